//! The MIG slices of a card. They are named as NVIDIA's device plugin names them.

use std::ffi::c_uint;

use nvml_wrapper::{Device, error::nvml_try};
use vramshare_shared::{
    Fraction, Mib,
    api::{Card, Slice},
};

/// Which file of /dev/nvidia-caps gives access to which instance.
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

/// Each with its handle and the memory in use. One that is being made or destroyed does not answer, and is left out.
pub fn of<'a>(device: &Device<'a>, parent: &Card) -> Vec<(Device<'a>, Card, Mib)> {
    let minors = std::fs::read_to_string(MIG_MINORS).unwrap_or_default();
    let read = |index: u32| {
        let handle = device.mig_device_by_index(index).ok()?;
        let (attributes, memory) = (handle.attributes().ok()?, handle.memory_info().ok()?);
        let sevenths = attributes.gpu_instance_slice_count;
        // The compute instances of one GPU instance share its memory, so they would isolate nobody.
        (attributes.compute_instance_slice_count == sevenths).then_some(())?;
        let (part, gb) = size(Mib::new(attributes.memory_size_mb), parent.total_mib)?;
        // Only the name shows an ending such as `+me`.
        let name = handle.name().unwrap_or_default();
        let profile = format!("{sevenths}g.{gb}gb{}", name.rsplit_once("gb").unwrap_or_default().1);
        let caps = instance_ids(&handle).and_then(|ids| caps(&minors, parent.minor, ids)).unwrap_or_default();
        let card = Card {
            uuid: handle.uuid().ok()?,
            model: format!("{} MIG {profile}", parent.model),
            slice: Some(Box::new(Slice { parent: parent.uuid.clone(), index, profile, part, caps })),
            total_mib: Mib::from_bytes_down(memory.total),
            capacity_mib: Mib::from_bytes_down(memory.total.saturating_sub(memory.reserved)),
            ..parent.clone()
        };
        Some((handle, card, Mib::from_bytes_up(memory.used)))
    };
    (0..device.mig_device_count().unwrap_or(0)).filter_map(read).collect()
}

/// A slice's part of its card, which is a number of eighths, and the gigabytes in its profile's name.
fn size(slice: Mib, card: Mib) -> Option<(Fraction, u64)> {
    let eighths = (slice.get() * 8).div_ceil(card.get().max(1));
    let part = Fraction::from_millionths((eighths * 125_000).into())?;
    Some((part, (eighths * card.get().div_ceil(1024) + 4) / 8))
}

/// Those of its GPU instance and its compute instance.
#[expect(unsafe_code, reason = "nvml-wrapper has no method for these two calls")]
fn instance_ids(slice: &Device<'_>) -> Option<[c_uint; 2]> {
    let (library, mut ids) = (slice.nvml().lib(), [0; 2]);
    let calls = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId];
    for (call, id) in calls.into_iter().zip(&mut ids) {
        // SAFETY: each takes a live handle, and writes one integer.
        nvml_try(unsafe { call.as_ref().ok()?(slice.handle(), id) }).ok()?;
    }
    Some(ids)
}

fn caps(minors: &str, card: u32, [gpu, compute]: [c_uint; 2]) -> Option<Vec<u32>> {
    let number = |name: &String| minors.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
    [format!("gpu{card}/gi{gpu}/access "), format!("gpu{card}/gi{gpu}/ci{compute}/access ")]
        .iter()
        .map(number)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_have_the_gigabytes_of_nvidias_names() {
        let gb = |slice, card| size(Mib::new(slice), Mib::new(card)).map(|(part, gb)| (part.percent(), gb));
        assert_eq!([gb(4864, 40960), gb(19968, 40960)], [Some((12.5, 5)), Some((50.0, 20))]);
        assert_eq!([gb(9984, 81559), gb(80384, 81559)], [Some((12.5, 10)), Some((100.0, 80))]);
        assert_eq!([gb(16896, 143_771), gb(5952, 24576)], [Some((12.5, 18)), Some((25.0, 6))]);
        assert_eq!(gb(4864, 0), None);
    }

    #[test]
    fn a_slice_needs_the_files_of_both_its_instances() {
        let minors = "config 1\ngpu0/gi1/access 12\ngpu1/gi1/access 147\ngpu1/gi1/ci0/access 148\ngpu1/gi11/access 237\n";
        assert_eq!(caps(minors, 1, [1, 0]), Some(vec![147, 148]));
        assert_eq!(caps(minors, 0, [1, 0]), None);
    }
}
