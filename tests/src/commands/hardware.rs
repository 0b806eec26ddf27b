//! `hardware`.

use std::path::PathBuf;

use anyhow::Result;
use vramshare_dev::host::{checkout, hardware};

#[derive(clap::Args)]
pub struct Hardware {
    /// The folder to write [default: target/hardware]
    #[arg(value_name = "FOLDER")]
    folder: Option<PathBuf>,
    /// Build vramshare with optimisations
    #[arg(long)]
    release: bool,
}

pub async fn run(args: Hardware) -> Result<()> {
    let folder = args.folder.unwrap_or(checkout::target()?.join("hardware"));
    let mib = hardware::write(&folder, &checkout::build(args.release).await?).await?.div_ceil(1 << 20);
    eprintln!(
        "Wrote {} ({mib} MiB). Copy it to a machine with an NVIDIA card, and there: sh run.sh [RESULTS]",
        folder.display()
    );
    Ok(())
}
