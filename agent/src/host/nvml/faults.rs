//! Why a card that answers must take no pods. A query that is not supported shows no fault.

use nvml_wrapper::{
    Device,
    enum_wrappers::device::{ComputeMode, EccCounter, MemoryError},
    enums::device::SampleValue,
    structs::device::FieldId,
    sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
};
use vramshare_shared::api::{Fault, FaultReason};

/// Failures come before settings, since only a failure evicts the card's pods. A webhook of 789b355 knows a setting by its
/// words, so those must stay for as long as a rollback can lead there.
/// MIG mode is a fault only of a card that shows no slice.
pub fn fault(device: &Device<'_>, lacks_slices: bool) -> Option<Fault> {
    let ecc = || {
        let count = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok()?;
        (count > 0).then_some("uncorrectable ECC errors; reset the card")
    };
    let failure = recovery_action(device).or_else(ecc).map(|words| Fault::new(FaultReason::Unhealthy, words));
    let mig = lacks_slices.then(|| Fault::new(FaultReason::MigMode, "MIG mode is on"));
    failure.or(mig).or_else(|| compute_mode(device))
}

/// Drivers say from 565 on. Their other actions leave the card in use.
fn recovery_action(device: &Device<'_>) -> Option<&'static str> {
    const RESET: u64 = 1;
    const REBOOT: u64 = 2;
    const DRAIN_AND_RESET: u64 = 4;
    let mut samples = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?;
    let action = match samples.pop()?.ok()?.value.ok()? {
        SampleValue::U32(action) => action.into(),
        SampleValue::U64(action) => action,
        SampleValue::I64(_) | SampleValue::F64(_) => return None,
    };
    match action {
        RESET | DRAIN_AND_RESET => Some("the driver asks for a reset of the card"),
        REBOOT => Some("the driver asks for a reboot of the node"),
        _ => None,
    }
}

/// In any other mode than the default, a second pod would get no CUDA context.
fn compute_mode(device: &Device<'_>) -> Option<Fault> {
    let mode = match device.compute_mode().ok()? {
        ComputeMode::Default => return None,
        ComputeMode::Prohibited => "prohibited",
        ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread => "exclusive-process",
    };
    let words = format!("the compute mode is {mode}; set it back with nvidia-smi -c DEFAULT");
    Some(Fault::new(FaultReason::ComputeMode, words))
}
