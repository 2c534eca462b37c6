"""Signal processing: from timestamped samples to windows on a regular grid."""
