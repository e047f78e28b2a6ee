from dnnl_mem import _os

lock = _os.import_lock
