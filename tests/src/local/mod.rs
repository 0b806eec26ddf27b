//! A real Kubernetes on this host, out of its sight.
//!
//! The control plane is one [`machine::Machine`], which holds a bridge. Each node is another, nested in the
//! first one's PID namespace and wired to that bridge. No route leads out.

pub mod control_plane;
pub mod forward;
pub mod machine;
pub mod node;
mod nvidia_runtime;
pub(crate) mod pki;
