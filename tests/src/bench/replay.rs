//! One run through a trace: pods arrive one at a time and stay, and one that fits nowhere is not tried again.

use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use vramshare_shared::{
    Mib, Timestamp,
    api::{Amount, Policy, Request},
    cluster::{Cluster, NodeState, Resources},
    ledger::Placement,
    placement::{Picker, host_for},
    synthetic::{self, SyntheticNode},
};

pub struct PodRow {
    pub resources: Resources,
    /// `None` for a pod that asks for no GPU.
    pub request: Option<Request>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuPods {
    /// By the same policy, as in the published figures
    Policy,
    /// Spread as the stock scheduler would, as in a real cluster
    Scheduler,
}

pub struct Replay<'a> {
    pub nodes: &'a [SyntheticNode],
    pub pods: &'a [PodRow],
    pub policy: Policy,
    pub cpu_pods: CpuPods,
    /// In percent of all GPU memory.
    pub demand: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub allocated_percent: f64,
    pub demand_percent: f64,
    pub pods: usize,
    pub unplaced: usize,
    /// The allocated percentage at the moment when demand reached each whole percent, from 0.
    pub curve: Vec<f64>,
}

impl Replay<'_> {
    pub fn run(&self, seed: u64) -> Outcome {
        let mut random = StdRng::seed_from_u64(seed);
        let capacity = self.nodes.iter().map(SyntheticNode::capacity).sum::<Mib>().get() as f64;
        let mean_card = capacity / self.nodes.iter().map(|node| node.cards.len()).sum::<usize>() as f64;
        let arrivals = self.arrivals(&mut random, capacity, mean_card);
        let mut cluster = Cluster::default();
        self.nodes.iter().for_each(|node| node.add_to(&mut cluster));

        let mut outcome = Outcome { pods: arrivals.len(), curve: vec![0.0], ..Default::default() };
        let (mut asked, mut allocated) = (0.0, Mib::ZERO);
        for (at, row) in arrivals.iter().enumerate() {
            let pod = synthetic::pod(&at.to_string(), row.resources.clone(), row.request.clone());
            let placement = match Picker::new(&cluster, &pod, Timestamp::UNIX_EPOCH) {
                Some(picker) => picker.pick(self.policy, None),
                None => match self.cpu_pods {
                    CpuPods::Policy => host_for(&cluster, &pod.resources, self.policy),
                    CpuPods::Scheduler => schedulers_choice(&cluster, &pod.resources, &mut random),
                }
                .map(|node| Placement { node: node.name.clone(), cards: Default::default() }),
            };
            match placement {
                Some(placement) => {
                    allocated = allocated + placement.cards.values().copied().sum();
                    synthetic::settle(&mut cluster, pod, &placement);
                }
                None => outcome.unplaced += 1,
            }
            asked += demand_of(row, mean_card);
            outcome.demand_percent = 100.0 * asked / capacity;
            outcome.allocated_percent = 100.0 * allocated.get() as f64 / capacity;
            let reached = outcome.demand_percent as usize;
            outcome.curve.resize(reached + 1, outcome.allocated_percent);
        }
        outcome
    }

    /// The pods shuffled, and then cut short or followed by random draws, so that they just reach the demand.
    fn arrivals(&self, random: &mut StdRng, capacity: f64, mean_card: f64) -> Vec<&PodRow> {
        let mut shuffled: Vec<_> = self.pods.iter().collect();
        shuffled.shuffle(random);
        let draws = std::iter::from_fn(|| self.pods.choose(random));
        let (mut arrivals, mut asked) = (Vec::new(), 0.0);
        for pod in shuffled.into_iter().chain(draws) {
            if 100.0 * asked >= f64::from(self.demand) * capacity {
                break;
            }
            asked += demand_of(pod, mean_card);
            arrivals.push(pod);
        }
        arrivals
    }
}

/// In MiB. A fraction has no size until it has a card, so it counts on a card of the mean size.
fn demand_of(pod: &PodRow, mean_card: f64) -> f64 {
    let Some(request) = &pod.request else { return 0.0 };
    f64::from(request.cards)
        * match request.amount {
            Amount::Memory(size) => size.get() as f64,
            Amount::Fraction(part) => mean_card * f64::from(part.millionths()) / 1e6,
            Amount::Whole => mean_card,
        }
}

/// kube-scheduler's two default scores for CPU and memory, least allocated and balanced allocation, each a whole
/// number up to 100. Ties are drawn by lot.
fn schedulers_choice<'a>(
    cluster: &'a Cluster,
    pod: &Resources,
    random: &mut StdRng,
) -> Option<&'a NodeState> {
    let scored = cluster.nodes().filter_map(|node| {
        let facts = node.facts.as_ref().filter(|facts| node.pod_count < facts.max_pods)?;
        if pod.lacking(&facts.allocatable, &node.load).is_some() {
            return None;
        }
        let cpu = (node.load.cpu_milli + pod.cpu_milli) as f64 / facts.allocatable.cpu_milli as f64;
        let memory =
            (node.load.memory_bytes + pod.memory_bytes) as f64 / facts.allocatable.memory_bytes as f64;
        let [empty, balanced] = [cpu + memory, (cpu - memory).abs()].map(|x| (100.0 - 50.0 * x) as u32);
        Some(((empty + balanced, random.random::<u32>()), node))
    });
    scored.max_by_key(|(score, _)| *score).map(|(_, node)| node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::trace;

    fn run(pods: &str, policy: Policy, cpu_pods: CpuPods, demand: u32, seed: u64) -> Outcome {
        let nodes = "cpu_milli,memory_mib,gpu,model\n8000,8000,2,T4\n8000,8000,2,A10\n4000,4000,0,";
        let pods = format!("cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n{pods}");
        let (nodes, pods) = (trace::nodes(nodes.as_bytes()).unwrap(), trace::pods(pods.as_bytes()).unwrap());
        Replay { nodes: &nodes, pods: &pods, policy, cpu_pods, demand }.run(seed)
    }

    fn allocated(pods: &str) -> f64 {
        run(pods, Policy::Fragmentation, CpuPods::Policy, 130, 1).allocated_percent
    }

    #[test]
    fn cards_cpu_memory_and_models_each_bound_what_is_allocated() {
        assert_eq!(allocated("1,1,1,300"), 90.0);
        assert_eq!(allocated("4000,1,1,500"), 50.0);
        assert_eq!(allocated("1,8000,1,500"), 25.0);
        assert_eq!(allocated("1,1,1,500,A10|A100"), 50.0);
        assert_eq!(allocated("1,1,3,1000"), 0.0);
    }

    #[test]
    fn pods_are_drawn_or_dropped_until_the_demand_is_just_reached() {
        for listed in [1, 50] {
            let outcome = run(&"1,1,1,400\n".repeat(listed), Policy::Pack, CpuPods::Policy, 130, 1);
            assert_eq!((outcome.pods, outcome.unplaced, outcome.demand_percent), (13, 5, 130.0));
            assert_eq!((outcome.curve[50], outcome.curve[130]), (50.0, 80.0));
        }
    }

    #[test]
    fn the_stock_scheduler_puts_cpu_pods_in_the_way_of_cards_and_the_policy_does_not() {
        let pods = "4000,4000,0,0\n8000,8000,2,1000\n8000,8000,2,1000";
        let worst =
            |mode| (1..=8).map(|seed| run(pods, Policy::Fragmentation, mode, 100, seed).unplaced).max();
        assert_eq!([CpuPods::Policy, CpuPods::Scheduler].map(worst), [Some(0), Some(1)]);
    }
}
