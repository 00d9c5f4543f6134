"""Every assumption about Ray: file names, ids, options and versions."""
