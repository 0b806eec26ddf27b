//! The library under NVIDIA's own libcuda and `cuda.bindings`, which take their memory from the simulated driver.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use vramshare_cap::lending::{Borrower, Spare, Terms, lend};
use vramshare_cap::{Grant, file, usage::Snapshot};
use vramshare_dev::host::cache;
use vramshare_dev::host::libraries::{self, LIBCUDA};
use vramshare_dev::{Rig, run};
use vramshare_probe::report::{Costs, Report};

/// The container has 1 GiB of the first card and 2 GiB of the second.
pub async fn rig(driver: &str, libcuda: &std::path::Path, mib: &[u64]) -> Result<Rig> {
    let mut rig = Rig::new(driver, mib, false).await?;
    rig.use_library(libcuda, "libcuda.so.1")?;
    rig.mount(&libraries::cuda_bindings().await?, "bindings");
    rig.mount(&cache::nvidia_ml_py().await?, "pynvml");
    fs::write(rig.path("cuda_program.py"), include_str!("cuda_program.py"))?;
    Ok(rig)
}

pub const SHARES: [u64; 2] = [1024, 2048];
pub const CASES: [&str; 10] = [
    "refusal",
    "pools",
    "own_pool",
    "virtual_memory",
    "thread_with_no_context",
    "host_memory",
    "managed",
    "second_card",
    "exported",
    "lookups_from_threads",
];

pub async fn python(rig: &Rig, is_capped: bool, case: &str) -> Result<String> {
    let mut python = rig.command(&rig.preloads(is_capped), "timeout");
    python.args(["120", "/usr/bin/python3", "cuda_program.py", case]).env("PYTHONPATH", "bindings:pynvml");
    run(&mut python).await.with_context(|| format!("{case}, on driver {}", rig.driver.version))
}

pub async fn newest(mib: &[u64]) -> Result<Rig> {
    rig(LIBCUDA[0], &libraries::libcuda(LIBCUDA[0]).await?, mib).await
}

async fn check(case: &str) -> Result<()> {
    assert!(CASES.contains(&case));
    assert_eq!(python(&newest(&SHARES).await?, true, case).await?, "passed\n");
    Ok(())
}

#[tokio::test]
async fn a_program_sees_its_share_gets_cudas_own_error_beyond_it_and_goes_on() -> Result<()> {
    check("refusal").await
}

#[tokio::test]
async fn pools_are_counted_and_never_refused_what_they_have_cached() -> Result<()> {
    check("pools").await
}

#[tokio::test]
async fn memory_that_is_released_while_mapped_stays_charged() -> Result<()> {
    check("virtual_memory").await
}

#[tokio::test]
#[expect(unsafe_code, reason = "the program reads the page while it is written")]
async fn a_program_borrows_by_every_allocator_and_gets_its_new_size_while_it_runs() -> Result<()> {
    const GIB: u64 = 1 << 30;
    let rig = newest(&[1024]).await?;
    fs::write(rig.path(file::GRANT), Grant::first([[GIB, 4 * GIB]]).map(u64::to_ne_bytes).as_flattened())?;
    let page =
        memmap2::MmapRaw::map_raw(&fs::File::options().read(true).write(true).open(rig.path(file::GRANT))?)?;
    // SAFETY: the mapping is as long as a grant, and outlives it.
    let grant = Grant(unsafe { &*page.as_ptr().cast() });
    let table = || fs::read(rig.path(file::USAGE)).unwrap();
    let agent = async {
        loop {
            let (ask, new_size) =
                (Snapshot(&table()).ask(), if rig.path("resize").exists() { 6 * GIB } else { GIB });
            let pod = Borrower {
                terms: Terms { size: GIB, new_size, limit: 4 * GIB, booked: new_size },
                grant: grant.card(0),
                held: &|| Snapshot(&table()).holders(0).map(|(_, bytes)| bytes).sum(),
                asked: (ask != grant.answered()).then(|| ask.bytes()),
                is_quiet: false,
                rest: Default::default(),
            };
            lend(&[pod], Spare { unbooked: 2 * GIB, lendable: 2 * GIB });
            grant.answer(ask);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let said = tokio::select! { said = python(&rig, true, "stretching") => said?, never = agent => never };
    assert_eq!(said, "passed\n");
    Ok(())
}

#[tokio::test]
async fn pinned_host_memory_costs_nothing() -> Result<()> {
    check("host_memory").await
}

#[tokio::test]
async fn managed_memory_is_charged_in_full_until_it_is_freed_or_its_context_ends() -> Result<()> {
    check("managed").await
}

/// Older drivers have no such pools.
#[tokio::test]
async fn a_pool_of_managed_memory_is_charged_and_refused_like_other_managed_memory() -> Result<()> {
    assert_eq!(python(&newest(&SHARES).await?, true, "managed_pool").await?, "passed\n");
    Ok(())
}

#[tokio::test]
async fn a_programs_own_pool_is_charged_once_however_often_its_memory_is_freed_in_stream_order() -> Result<()>
{
    check("own_pool").await
}

#[tokio::test]
async fn memory_that_a_thread_with_no_context_makes_is_charged_and_refused() -> Result<()> {
    check("thread_with_no_context").await
}

#[tokio::test]
async fn lookups_from_many_threads_neither_hang_nor_disagree() -> Result<()> {
    check("lookups_from_threads").await
}

#[tokio::test]
async fn locations_that_are_no_card_and_null_pointers_get_the_drivers_own_answers() -> Result<()> {
    let rig = newest(&SHARES).await?;
    let plain = python(&rig, false, "odd_arguments").await?;
    assert!(plain.lines().count() > 8, "{plain}");
    assert_eq!(python(&rig, true, "odd_arguments").await?, plain);
    Ok(())
}

#[tokio::test]
async fn free_memory_falls_on_the_card_that_is_used() -> Result<()> {
    check("second_card").await
}

#[tokio::test]
async fn exported_memory_is_charged_once_and_until_its_descriptor_is_closed() -> Result<()> {
    check("exported").await
}

#[tokio::test]
async fn a_share_too_small_for_a_context_fails_cleanly() -> Result<()> {
    assert_eq!(python(&newest(&[4]).await?, true, "no_context").await?, "passed\n");
    Ok(())
}

#[tokio::test]
async fn every_lookup_gets_the_drivers_own_answer_but_for_the_hooked_functions() -> Result<()> {
    let rig = newest(&SHARES).await?;
    let (capped, plain) = (python(&rig, true, "lookups").await?, python(&rig, false, "lookups").await?);
    assert_eq!(capped.lines().count(), plain.lines().count());
    assert!(plain.lines().count() > 1000);
    let changed = capped.lines().zip(plain.lines()).filter(|(capped, plain)| capped != plain);
    let changed: std::collections::BTreeSet<_> =
        changed.filter_map(|(line, _)| line.split(' ').next()).collect();
    let hooked = [
        "cuCtxDestroy",
        "cuDevicePrimaryCtxRelease",
        "cuDevicePrimaryCtxReset",
        "cuGetProcAddress",
        "cuGraphLaunch",
        "cuLaunchCooperativeKernel",
        "cuLaunchKernel",
        "cuLaunchKernelEx",
        "cuMemAllocFromPoolAsync",
        "cuMemAllocManaged",
        "cuMemFree",
        "cuMemFreeAsync",
    ];
    assert_eq!(changed, hooked.into());
    Ok(())
}

/// libcuda compiles and launches the kernel, but beneath it no kernel computes.
#[tokio::test]
async fn the_probe_passes_every_step_until_it_notices_that_its_kernel_has_not_run() -> Result<()> {
    let (reports, said) = newest(&[1536]).await?.probe(true).await?;
    assert!(reports.contains(&Report::Measured(Costs::default())), "{reports:?}");
    assert_eq!(reports.last(), Some(&Report::Step("checking the kernel's answer".into())), "{said}");
    assert_eq!(said, "the kernel's answer is wrong\n");
    Ok(())
}
