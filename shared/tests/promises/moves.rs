//! A pod is moved only if its replacement can run, while quotas are lowered and the leader keeps changing.

use k8s_openapi::api::core::v1::ResourceQuota;
use rand::RngExt;
use serde_json::json;
use vramshare_shared::pools::Emptying;

use crate::{checks, support::object, world::World};

const WORKLOADS: usize = 5;

fn create_replica(world: &mut World, workload: usize) {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "w", "uid": format!("w{workload}"), "controller": true});
    let metadata = json!({"ownerReferences": [owner], "labels": {"workload": workload.to_string(), "protected": "false"}});
    world.create_patched(1, json!({"metadata": metadata}), &json!({"vramshare.io/gpu-mem": "3Gi"}));
}

fn set_quota(world: &mut World, pods: usize) {
    let quota = json!({"metadata": {"namespace": "ns", "name": "q"}, "spec": {"hard": {"pods": pods.to_string()}},
        "status": {"used": {"pods": world.pods.objects.len().to_string()}}});
    world
        .replicas
        .iter_mut()
        .for_each(|replica| replica.cluster.apply(&object::<ResourceQuota>(quota.clone())));
}

/// Returns how many pods were moved.
fn rebalance(seed: u64) -> Result<usize, String> {
    let mut world = World::new(seed, true);
    world.settings.policy = "spread".parse().unwrap();
    (0..WORKLOADS).for_each(|workload| create_replica(&mut world, workload));
    world.settle(checks::always, checks::at_rest)?;
    let lowered_at = world.random.random_range(0..30);
    for second in 0..120 {
        if world.random.random_bool(0.05) {
            world.restart_leader();
        }
        let allowed = if second < lowered_at { WORKLOADS } else { WORKLOADS - 1 };
        set_quota(&mut world, allowed);
        let index = &world.replicas[1].cluster;
        if let Some((card, _)) =
            Emptying::of_a_card(index, world.now).filter(|_| Emptying::current(index).is_none())
        {
            world.ledgers.change(&card.node, |ledger| ledger.spec.claims.push(card.claim));
        }
        world.calm_round();
        checks::always(&world)?;
        for workload in 0..WORKLOADS {
            if world.facts().iter().all(|pod| pod.labels["workload"] != workload.to_string()) {
                if world.pods.objects.len() >= allowed {
                    return Err(format!(
                        "the pod of workload {workload} was moved, and its quota refuses another"
                    ));
                }
                create_replica(&mut world, workload);
            }
        }
    }
    world.settle(checks::always, checks::at_rest)?;
    (world.running.len() == WORKLOADS).then_some(world.tally.moved).ok_or("a replacement does not run".into())
}

#[test]
fn no_pod_is_moved_unless_its_replacement_runs() {
    let moved: Vec<_> = (0..12)
        .map(|seed| rebalance(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}")))
        .collect();
    assert!(
        moved.iter().sum::<usize>() >= 10 && moved.iter().any(|pods| *pods < 2),
        "too little happened: {moved:?}"
    );
}
