//! Tests that cross several folders.

#[cfg(test)]
mod coverage_tests;
#[cfg(test)]
mod engine_tests;
#[cfg(test)]
mod family_plan_tests;
mod layering_tests;
#[cfg(test)]
mod plan_tests;
#[cfg(test)]
mod streaming_tests;
#[cfg(test)]
mod timestep_tests;
