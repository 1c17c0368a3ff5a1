//! How long a pod takes to its first packet on a real node.
