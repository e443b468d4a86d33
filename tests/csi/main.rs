//! The CSI driver, called over its socket by grpcurl as kubelet would call it.

mod calls;
mod isolation;
mod kubelet;
mod lifetime;
