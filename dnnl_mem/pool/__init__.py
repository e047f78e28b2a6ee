"""Private: allocation policy over integers. It knows no vendor."""
