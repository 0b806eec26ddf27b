//! PCIe and NVLink.

use nvml_wrapper_sys::bindings::{
    nvmlEnableState_t, nvmlGpuLevel_enum_NVML_TOPOLOGY_INTERNAL as SAME_BOARD,
    nvmlGpuLevel_enum_NVML_TOPOLOGY_NODE as SAME_NUMA_NODE,
    nvmlGpuLevel_enum_NVML_TOPOLOGY_SINGLE as SAME_SWITCH,
    nvmlGpuLevel_enum_NVML_TOPOLOGY_SYSTEM as SAME_MACHINE, nvmlGpuTopologyLevel_t,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_GPU as FAR_END_CARD,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as FAR_END_SWITCH, nvmlIntNvLinkDeviceType_t,
    nvmlPciInfo_t,
};

use super::*;
use crate::Link;

const NVSWITCH_BUS: u8 = 0xff;

fn pci_info(bus: u8) -> nvmlPciInfo_t {
    fn padded<const N: usize>(text: &str) -> [c_char; N] {
        std::array::from_fn(|position| text.as_bytes().get(position).map_or(0, |byte| *byte as c_char))
    }
    const NVIDIA: c_uint = 0x10de;
    nvmlPciInfo_t {
        busIdLegacy: padded(&format!("0000:{bus:02X}:00.0")),
        busId: padded(&format!("00000000:{bus:02X}:00.0")),
        domain: 0,
        bus: bus.into(),
        device: 0,
        pciDeviceId: NVIDIA,
        pciSubSystemId: NVIDIA,
    }
}

fn link_of(card: &Card, link: c_uint) -> Outcome<&Link> {
    card.nvlinks.get(link as usize).ok_or(if card.nvlinks.is_empty() {
        NOT_SUPPORTED
    } else {
        INVALID_ARGUMENT
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, pci: Out<nvmlPciInfo_t>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetPciInfo", device, |_, card| put(pci, pci_info(card.pci_bus)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTopologyCommonAncestor(
    device: nvmlDevice_t,
    other: nvmlDevice_t,
    level: Out<nvmlGpuTopologyLevel_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetTopologyCommonAncestor", device, |driver, card| {
        let other = card_of(driver, other)?;
        let shared = if card.uuid == other.uuid {
            SAME_BOARD
        } else if card.numa_node != other.numa_node {
            SAME_MACHINE
        } else if card.pcie_switch.is_some() && card.pcie_switch == other.pcie_switch {
            SAME_SWITCH
        } else {
            SAME_NUMA_NODE
        };
        put(level, shared)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(
    device: nvmlDevice_t,
    link: c_uint,
    active: Out<nvmlEnableState_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetNvLinkState", device, |_, card| {
        put(active, (*link_of(card, link)? != Link::Inactive).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(
    device: nvmlDevice_t,
    link: c_uint,
    pci: Out<nvmlPciInfo_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetNvLinkRemotePciInfo", device, |driver, card| {
        let bus = match link_of(card, link)? {
            Link::Card { uuid } => {
                driver.cards.iter().find(|far| far.uuid == *uuid).ok_or(NOT_FOUND)?.pci_bus
            }
            Link::Switch => NVSWITCH_BUS,
            Link::Inactive => return Err(NOT_SUPPORTED),
        };
        put(pci, pci_info(bus))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemoteDeviceType(
    device: nvmlDevice_t,
    link: c_uint,
    kind: Out<nvmlIntNvLinkDeviceType_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetNvLinkRemoteDeviceType", device, |_, card| match link_of(card, link)? {
        Link::Card { .. } => put(kind, FAR_END_CARD),
        Link::Switch => put(kind, FAR_END_SWITCH),
        Link::Inactive => Err(NOT_SUPPORTED),
    })
}
