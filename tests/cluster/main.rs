//! Tests against a real Kubernetes, one module for each topic.

mod harness;
