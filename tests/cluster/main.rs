//! Tests against a real Kubernetes, one module for each topic.

mod asking;
mod booking;
mod chaos;
mod harness;
mod install;
mod moving;
mod nvml_sim;
mod operating;
mod repairs;
mod restarts;
mod reviews;
mod sharing;
mod spellings;
