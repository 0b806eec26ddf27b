//! `hardware`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use vramshare_dev::hardware::{folder, pieces, table::table};
use vramshare_dev::host::checkout;
use vramshare_dev::host::process::step;

#[derive(clap::Args)]
pub struct Hardware {
    /// The folder to write [default: target/hardware]
    #[arg(value_name = "FOLDER")]
    folder: Option<PathBuf>,
    /// Build vramshare with optimisations
    #[arg(long)]
    release: bool,
    /// Write nothing, and print the manual's table for the results.txt of a run
    #[arg(long, value_name = "FILE", conflicts_with_all = ["folder", "release"])]
    table: Option<PathBuf>,
}

pub async fn run(args: Hardware) -> Result<()> {
    if let Some(file) = args.table {
        let read = fs::read_to_string(&file).map_err(Into::into).and_then(|results| table(&results));
        print!("{}", read.with_context(|| format!("cannot read {}", file.display()))?);
        return Ok(());
    }
    let folder = args.folder.unwrap_or(checkout::target()?.join("hardware"));
    let mib = folder::write(&folder, &checkout::build(args.release).await?).await?.div_ceil(1 << 20);
    let pieces = step("Packing a cluster", pieces::pack(&folder.join("cluster"), args.release)).await?;
    eprintln!(
        "Wrote {}: {mib} MiB, and {pieces} pieces in cluster/ that only the part `product` needs.\n\
         Copy it to a machine with an NVIDIA card, and there: sh run.sh [RESULTS] [PART]...",
        folder.display()
    );
    Ok(())
}
