//! The chart and the real image on a real kubelet, with real packets.
