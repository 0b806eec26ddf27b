//! Tests against a real Kubernetes, one module for each topic.

mod chaos;
mod harness;
mod nvml_sim;
