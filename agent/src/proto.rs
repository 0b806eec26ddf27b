//! Code generated from `proto/`.

#![allow(dead_code, clippy::all, reason = "each side of each service is generated, and only one is used")]

pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}
