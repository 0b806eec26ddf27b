//! The paths under which moved items were released.

#[doc(hidden)]
pub use crate::api::{annotations as mirror, ticket};

#[doc(hidden)]
pub mod admit {
    pub use crate::admission::{Decision, charge, decide, vet};
}

#[doc(hidden)]
pub mod restore {
    pub use crate::{
        admission::strip::{strip as restore, *},
        api::affinity::{PREFERRED, REQUIRED, has_rules},
    };
}

#[doc(hidden)]
pub mod sketch {
    pub use crate::synthetic::{SyntheticNode as NodeSketch, pod, settle};
}
