"""Private: who keeps what alive, and in what order work runs."""
