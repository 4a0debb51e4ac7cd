//! Tells a world size that a launcher has changed from one that the user chose.

use crate::job::ATTEMPT;

const VARIABLE: &str = "BURN_DDP_PLANNED_WORLD_SIZES";

/// The variable by which our launcher passes the world sizes of all machines and of the first attempt.
pub(crate) fn variable([full, first]: [usize; 2]) -> (&'static str, String) {
    (VARIABLE, format!("{full},{first}"))
}

/// Whether the job was planned for a world size that `fits`, whatever it has now. Torchrun does not say, so under it
/// any restart counts.
pub fn is_resized_from(fits: impl Fn(usize) -> bool) -> bool {
    match std::env::var(VARIABLE) {
        Ok(sizes) => sizes.split(',').flat_map(str::parse).any(fits),
        Err(_) => std::env::var(ATTEMPT).is_ok_and(|restarts| restarts != "0"),
    }
}
