//! The hardware check of the whole product, from its packed pieces, on the simulated driver.

use anyhow::Result;
use nvml_sim::{Card, Driver};
use vramshare_dev::hardware::{folder, pieces};
use vramshare_dev::host::checkout;

use crate::hardware::run_script;

#[tokio::test]
#[ignore = "slow tier"]
async fn the_packed_cluster_passes_all_that_needs_no_pytorch() -> Result<()> {
    let checks = tempfile::tempdir_in(checkout::state()?)?;
    let (checks, driver) = (checks.path(), Driver::new(vec![Card::new("m", 0, "Tesla T4", 15360)]));
    folder::write(checks, &checkout::build(false).await?).await?;
    let (status, said) = run_script(checks, "product", &driver).await?;
    assert!(status == Some(3) && said.contains("copy the folder cluster"), "{said}");

    pieces::pack(&checks.join("cluster"), false).await?;
    for piece in std::fs::read_dir(checks.join("cluster"))? {
        assert!(piece?.metadata()?.len() < folder::MAX_BYTES);
    }
    let (status, said) = run_script(checks, "product", &driver).await?;
    assert_eq!((status, said.matches("PASS").count()), (Some(3), 7), "{said}");
    assert!(said.contains("MISSING product torch"), "{said}");
    Ok(())
}
