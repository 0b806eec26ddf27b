//! A stand-in for NVIDIA's container runtime, so that a container can be asked which cards it sees.

use anyhow::Result;

use super::node::Node;

impl Node {
    /// Puts the stand-in in front of runc. It knows the cards that the node started with.
    pub fn install_nvidia_runtime(&self) -> Result<()> {
        let cards = self.spec.driver.cards.iter().map(|card| format!("{} {}\n", card.uuid, card.minor));
        self.machine.write("/etc/nvidia-cards", cards.collect::<String>())?;
        self.machine.write_script("/opt/bin/runc-without-cgroups", include_str!("nvidia-runtime.sh"))
    }

    /// Makes the runtime blind to requests for cards, as plain runc is.
    pub fn remove_nvidia_runtime(&self) -> Result<()> {
        self.machine.write("/etc/nvidia-cards", "")
    }
}
