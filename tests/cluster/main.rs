//! Tests against a real Kubernetes, one module for each topic.

mod chaos;
mod harness;
mod install;
mod nvml_sim;
