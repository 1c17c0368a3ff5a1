//! Kubeconfigs as people have them.
