//! Who may be suspended, what a sleeper is told, and who goes once it has waited too long.

use serde_json::json;
use vramshare_shared::{Mib, api::Suspension};

use crate::{
    borrowing::{asking, lend, limited, site},
    site::{Site, annotated},
    support::{gib, merge},
};

const LABEL: &str = "vramshare.io/suspend-after";

#[test]
fn the_label_reaches_running_borrowers_unless_they_opt_out() {
    let (mut site, mut unwilling) = (site(), limited("8Gi"));
    merge(&mut unwilling, annotated(json!({"vramshare.io/suspend": "False"})));
    for (name, patch) in [("borrower", limited("8Gi")), ("unwilling", unwilling), ("fixed", json!({}))] {
        site.run(name, "a0", gib(2), patch);
    }
    for (labels, seconds) in [(json!({LABEL: "1h30m"}), Some(5400)), (json!({}), None)] {
        site.label_namespace(labels);
        site.pass(2);
        let given = ["borrower", "unwilling", "fixed"]
            .map(|name| site.reservation(name).stretch.suspend_after_seconds);
        assert_eq!(given, [seconds, None, None]);
    }
}

#[test]
fn a_label_or_an_annotation_that_cannot_be_read_is_denied_with_the_fix() {
    let mut site = site();
    assert!(
        site.denial(asking("2Gi", annotated(json!({"vramshare.io/suspend": "never"})))).contains("\"false\"")
    );
    for (text, fix) in [("600", "such as 30m"), ("0s", "at least 1s")] {
        site.label_namespace(json!({LABEL: text}));
        assert!(site.denial(asking("2Gi", limited("8Gi"))).contains(fix));
    }
}

/// The sleeper needs 9 GiB of 16, beside a pod that has booked this many and one that has borrowed 8.
fn waiting(booked: u64) -> Site {
    let mut site = site();
    site.run("owner", "a0", gib(booked), json!({}));
    lend(&mut site, &[("busy", 8.min(12 - booked), 5, false), ("sleeper", 0, 0, true)]);
    let suspension = Suspension { suspended_mib: Mib::gib(9), waits_to_wake: true, ..Default::default() };
    site.change("a", |spec| spec.reservations[2].suspension = suspension);
    site.pass(2);
    site
}

#[test]
fn an_overdue_sleeper_gets_its_memory_from_borrowers_and_goes_itself_only_if_that_is_booked() {
    for (booked, told, victim, why) in [
        (1, "they cannot be suspended", "busy", "a suspended pod had waited 10 minutes"),
        (8, "which other pods have booked", "sleeper", "had no room for it to wake"),
    ] {
        let mut site = waiting(booked);
        assert!(site.awake["sleeper"].contains(told) && site.evicted.is_empty(), "{:?}", site.awake);
        site.change("a", |spec| {
            spec.reservations[1..].iter_mut().for_each(|held| held.recalled = true);
            spec.reservations[2].suspension.overdue = true;
            spec.reservations[2].loans =
                vramshare_shared::api::Shares::from_iter([("GPU-a0".into(), Mib::gib(7))]);
        });
        site.pass(2);
        assert_eq!(site.evicted, [victim]);
        assert!(site.notices[victim].contains(why), "{:?}", site.notices);
    }
}
