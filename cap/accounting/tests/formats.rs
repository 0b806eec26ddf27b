//! A container keeps its files for life, so those of a release must open in every later one.

use vramshare_cap::{CardLimit, Limits, Uuid, usage::Snapshot};

#[test]
fn the_released_limits_open_whole() {
    let limits = Limits::parse(include_str!("../../../tests/fixtures/789b355/cap/limits")).unwrap();
    let uuid = Uuid::parse("GPU-ba4a8c5d-b5eb-2b0b-f292-48251a83fec8").unwrap();
    let cards = vec![CardLimit { uuid, container: 4 << 30, pod: 4 << 30 }];
    assert_eq!(limits, Limits { container: 0, overhead: 0, allowance: 0, cards });
}

/// The sample ends after the one slot in use. Its process holds 1 GiB and a context of 300 MiB.
#[test]
fn the_released_table_says_what_its_process_holds() {
    let table = Snapshot(include_bytes!("../../../tests/fixtures/789b355/cap/usage"));
    assert_eq!(table.bytes_in_use(), table.0.len());
    assert_eq!(table.holders(0).collect::<Vec<_>>(), [(0, 1324 << 20)]);
    assert_eq!(table.holders(1).count(), 0);
}
