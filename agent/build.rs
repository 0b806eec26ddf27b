fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["device_plugin.proto", "pod_resources.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(files)?)
}
