//! Previewing, staging and undoing a change across sites.
