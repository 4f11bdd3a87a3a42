//! Each container against the values that its own library reads, which
//! `scripts/reference/containers.py` wrote.

use lorakiln_shaders::quant::Format;
use proptest::prelude::*;

use super::*;

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/containers").join(name)
}

fn expected(key: &str) -> StoredTensor {
    TensorFile::open(&path("expected.safetensors")).unwrap().get(key).unwrap()
}

#[test]
fn every_type_has_the_values_that_its_own_library_gives() {
    let pickled = &["half", "brain", "part", "turned", "last", "parameter", "scalar"][..];
    for (name, keys) in [
        ("packed.gguf", &["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K"][..]),
        ("packed.gguf", &["Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "F64"]),
        ("fp8.safetensors", &["e4m3fnuz.weight", "e5m2fnuz.weight"]),
        ("deepspeed-model-state.pt", &["double", "eighth"]),
        ("fp8.safetensors", &["e4m3.weight", "e5m2.weight", "older.weight", "newer.weight"]),
        ("lightning.ckpt", pickled),
        ("plain.pt", pickled),
    ] {
        for key in keys {
            let [ours, theirs] =
                [TensorFile::open(&path(name)).unwrap().get(key).unwrap(), expected(key)]
                    .map(|tensor| format!("{:?} {:?}", tensor.shape, tensor.values()));
            assert_eq!(ours, theirs, "{key} in {name}");
        }
    }
    assert!(!Path::new("the-pickle-ran").exists());
}

/// PyTorch names each entry after the file, and the length of this name misled the zip reader.
#[test]
fn a_pickle_opens_whatever_the_length_of_its_name() {
    let file = TensorFile::open(&path("mmmmmmmmmmmmmmmmmmmmm.ckpt")).unwrap();
    assert_eq!(file.get("w").unwrap().values().len(), 320);
}

#[test]
fn packing_loses_what_gguf_and_bitsandbytes_lose() {
    for (format, key) in [(Format::Q8_0, "through-int8"), (Format::Nf4, "through-nf4")] {
        let mut values = expected("values").values();
        let mut bytes = vec![0; format.bytes(512).unwrap()];
        format.encode(&values, &mut bytes);
        format.decode(&bytes, 1.0, &mut values);
        assert!(crate::testing::distance(&values, &expected(key).values()) < 1e-6, "{format}");
    }
}

#[test]
fn other_quantizations_are_refused_by_name() {
    for (name, key, cause) in [
        ("packed.gguf", "IQ3_S", "as IQ3_S, which is not supported"),
        ("deepspeed-model-state.pt", "mask", "as BOOL, which is not supported"),
        ("fp8.safetensors", "rows.weight", "with more than one scale"),
        ("fp8.safetensors", "mx.weight", "as mxfp8"),
    ] {
        let error = TensorFile::open(&path(name)).unwrap().get(key).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn views_cut_turn_and_swap_dense_strided_and_packed_tensors() {
    let view = |name, key, view| {
        TensorFile::open(&path(name))
            .unwrap()
            .get(key)
            .unwrap()
            .viewed(view)
            .map(|tensor| tensor.values())
    };
    let turned = expected("turned").values();
    let packed = expected("Q5_K").values();
    assert_eq!(
        view("plain.pt", "turned", View::Rows { start: 2, len: 3, total: 8 }).unwrap(),
        turned[12..30]
    );
    assert_eq!(
        view("plain.pt", "turned", View::Transposed).unwrap()[16..40],
        expected("part").values()
    );
    assert_eq!(
        view("packed.gguf", "Q5_K", View::Rows { start: 1, len: 1, total: 2 }).unwrap(),
        packed[256..]
    );
    assert_eq!(
        view("packed.gguf", "Q5_K", View::Swapped).unwrap(),
        [&packed[256..], &packed[..256]].concat()
    );
    assert_eq!(view("packed.gguf", "Q5_K", View::Transposed), None);
}

proptest! {
    #![proptest_config(crate::testing::seeded(400))]

    #[test]
    fn a_damaged_file_is_refused_or_has_its_tensors_within_it(
        name in prop::sample::select(vec!["packed.gguf", "lightning.ckpt"]),
        (at, byte) in (0..1500usize, any::<u8>()),
    ) {
        let mut bytes = std::fs::read(path(name)).unwrap();
        prop_assert!(read(&bytes[..at]).is_err());
        bytes[at] = byte;
        for (_, place) in read(&bytes).map_or(vec![], |contents| contents.tensors) {
            prop_assert!(place.range.end <= bytes.len());
        }
    }
}
