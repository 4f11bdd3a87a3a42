pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    Default::default()
}
