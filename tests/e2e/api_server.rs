//! An API server that is slow, busy or restored from a backup.
