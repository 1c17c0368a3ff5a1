//! A real node in namespaces of its own.
