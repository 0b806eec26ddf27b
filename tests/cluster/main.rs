//! Tests against a real Kubernetes, one module for each topic. The modules `slow` and `peers` are the other two tiers.

mod asking;
mod booking;
mod cap;
mod chaos;
mod compute;
mod daily;
mod hardware;
mod harness;
mod install;
mod jupyterhub;
mod moving;
mod nvml_sim;
mod odd_objects;
mod operating;
mod peers;
mod pools;
mod preempting;
mod repairs;
mod restarts;
mod reviews;
mod sharing;
mod slow;
mod spellings;
mod stuck_nodes;
mod teams;
