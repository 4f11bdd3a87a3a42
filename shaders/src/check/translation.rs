//! Every kernel in the languages of DX12 and Metal, which no driver here could compile.
//!
//! A stand-in for CubeCL's server takes the self-check's launches and translates them.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::{env, fs};

use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::device::DeviceId;
use cubecl::dry_run::LaunchMode;
use cubecl::features::MmaConfig;
use cubecl::future::DynFut;
use cubecl::ir::DeviceProperties;
use cubecl::logging::ServerLogger;
use cubecl::prelude::KernelId;
use cubecl::profile::ProfileDuration;
use cubecl::server::*;
use cubecl::wgpu::{WgpuServer, WgslCompiler, wgpu};
use cubecl::{Compiler, CubeKernel, MemoryAllocationMode};
use cubecl_common::device::{DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_cpp::MslCompiler;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::PitchedMemoryLayoutPolicy;
use cubecl_server::memory_management::{ManagedMemoryHandle, StreamMemoryReport};
use cubecl_server::storage::{ComputeStorage, ManagedResource};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, Module};

use super::*;
use crate::Card;

/// Gives a kernel's sources by their file extensions, or says what is wrong with it.
type Translate = fn(&dyn CubeKernel, [u32; 3]) -> Result<Vec<(&'static str, String)>, String>;

#[derive(Debug, Default)]
struct Log {
    seen: HashSet<KernelId>,
    names: BTreeSet<String>,
    faults: Vec<String>,
}

#[derive(Debug)]
struct Translator {
    utilities: Arc<ServerUtilities>,
    translate: Translate,
    log: Arc<Mutex<Log>>,
}

/// Through WGSL and naga, as wgpu does for `dx12` and for `webgpu` on a Mac.
fn portably(
    kernel: &dyn CubeKernel,
    count: [u32; 3],
) -> Result<Vec<(&'static str, String)>, String> {
    let fault = |error: &dyn std::fmt::Debug| format!("{error:?}");
    let wgsl = WgslCompiler.compile(kernel.define(), &Default::default()).map_err(|e| fault(&e))?;
    let module = naga::front::wgsl::parse_str(&wgsl.to_string()).map_err(|e| fault(&e))?;
    // With no subgroups, no 64-bit types and no other extension than f16.
    let allowed = Capabilities::SHADER_FLOAT16 | Capabilities::SHADER_FLOAT16_IN_FLOAT32;
    let info =
        Validator::new(ValidationFlags::all(), allowed).validate(&module).map_err(|e| fault(&e))?;
    within_default_limits(&module, count)?;

    let mut for_dx12 = String::new();
    let model = hlsl::ShaderModel::V6_2;
    let options = hlsl::Options { shader_model: model, ..Default::default() };
    let written =
        hlsl::Writer::new(&mut for_dx12, &options, &Default::default()).write(&module, &info, None);
    written.map_err(|e| fault(&e))?.entry_point_names.remove(0).map_err(|e| fault(&e))?;
    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (for_metal, mut written) =
        msl::write_string(&module, &info, &options, &Default::default()).map_err(|e| fault(&e))?;
    written.entry_point_names.remove(0).map_err(|e| fault(&e))?;
    Ok(vec![("hlsl", for_dx12), ("metal", for_metal)])
}

fn within_default_limits(module: &Module, count: [u32; 3]) -> Result<(), String> {
    let limits = wgpu::Limits::default();
    let [x, y, z] = module.entry_points[0].workgroup_size;
    let variables = || module.global_variables.iter().map(|(_, variable)| variable);
    let shared = variables().filter(|variable| variable.space == AddressSpace::WorkGroup);
    let shared = shared
        .map(|variable| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16));
    let buffers =
        variables().filter(|variable| matches!(variable.space, AddressSpace::Storage { .. }));
    let uses = [
        ("shared memory", shared.sum(), limits.max_compute_workgroup_storage_size),
        ("buffers", buffers.count() as u32, limits.max_storage_buffers_per_shader_stage),
        ("units", x * y * z, limits.max_compute_invocations_per_workgroup),
        ("depth", z, limits.max_compute_workgroup_size_z),
        ("cubes", count.into_iter().fold(0, u32::max), limits.max_compute_workgroups_per_dimension),
    ];
    let over = uses.into_iter().find(|(_, used, limit)| used > limit);
    over.map_or(Ok(()), |(what, used, limit)| Err(format!("{what}: {used} of {limit}")))
}

/// By CubeCL's own compiler, as for `metal`.
fn natively(kernel: &dyn CubeKernel, _: [u32; 3]) -> Result<Vec<(&'static str, String)>, String> {
    let compiled = MslCompiler::default().compile(kernel.define(), &Default::default());
    let compiled = compiled.map_err(|error| format!("{error:?}"))?;
    let source = compiled.to_string();
    match compiled.shared_memory_size {
        bytes if bytes > 32 << 10 => Err(format!("{bytes} bytes of shared memory")),
        _ if source.contains("#error") => Err(source),
        _ => Ok(vec![("native.metal", source)]),
    }
}

/// A card with these properties whose allocations are padded to `alignment`, and what it is given.
fn translator(
    translate: Translate,
    dtypes: &[DType],
    alignment: usize,
    change: fn(&mut DeviceProperties),
) -> Option<(Card, Arc<Mutex<Log>>)> {
    static COUNT: AtomicU16 = AtomicU16::new(0);
    let real = tests::cards().last()?.client;
    let mut properties = real.properties().clone();
    change(&mut properties);
    let id = DeviceId { type_id: 99, index_id: COUNT.fetch_add(1, Ordering::Relaxed) };
    let (utilities, _) = ServerUtilities::init(
        ServiceId::of::<Translator>(id),
        "translator",
        properties,
        real.target_properties().clone(),
        Arc::default(),
        PitchedMemoryLayoutPolicy::new(alignment),
    );
    let log = Arc::<Mutex<Log>>::default();
    let client =
        Client::init(id, Translator { utilities: utilities.into(), translate, log: log.clone() });
    Some((Card::around(client, dtypes.into(), None).compile_only(), log))
}

/// The names of the kernels that the self-check launches on a card with these properties.
fn translate_all(
    translate: Translate,
    dtypes: &[DType],
    change: fn(&mut DeviceProperties),
) -> Option<BTreeSet<String>> {
    let (card, log) = translator(translate, dtypes, 256, change)?;
    let device = tests::open(card, MEMORY);
    for dtype in dtypes.iter().copied() {
        let formats = Format::ALL.into();
        let paths = [&[FastPath::Narrow], &FastPath::UNITS[..]].concat();
        assert_eq!(
            verify(&device, &Needs { dtype, weights: dtype, formats, paths }, &|| ()),
            Ok(vec![])
        );
        let variants = heavy::variants(&heavy::GROUPS, dtype);
        assert_eq!(verify_variants(&device, &variants, &mut BTreeSet::new(), &|| ()), Ok(vec![]));
    }
    device.sync().unwrap();
    let log = log.lock().unwrap();
    assert!(log.faults.is_empty(), "{}", log.faults.join("\n"));
    println!("{} kernels in {} forms", log.names.len(), log.seen.len());
    Some(log.names.clone())
}

/// By reading the source, so that a kernel which the self-check leaves out is noticed too.
fn every_kernel(folder: &std::path::Path) -> BTreeSet<String> {
    let of_file = |path: std::path::PathBuf| {
        if path.is_dir() {
            return every_kernel(&path);
        }
        let text = fs::read_to_string(path).unwrap();
        let name = |rest: &str| Some(rest.split_once("fn ")?.1.split(['<', '(']).next()?.into());
        text.split(concat!("#[cube", "(launch")).skip(1).filter_map(name).collect()
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| of_file(entry.unwrap().path())).collect()
}

/// The laboratory compiles those that only CUDA has.
fn assert_is_every_kernel(names: Option<BTreeSet<String>>, lacking: &[&str]) {
    let mut all = every_kernel(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(all.len() > 20);
    for name in ["matmul_pipelined", "attention_forward_flash", "attention_backward_flash"]
        .iter()
        .chain(lacking)
    {
        assert!(all.remove(*name), "{name}");
    }
    assert_eq!(names.unwrap_or(all.clone()), all);
}

#[test]
fn every_kernel_becomes_hlsl_and_msl_within_webgpus_default_limits() {
    assert_is_every_kernel(
        translate_all(portably, &[DType::F32, DType::F16], |properties| {
            properties.hardware.max_shared_memory_size = 16 << 10;
            properties.features.matmul.cmma.clear();
        }),
        &["matmul_wide", "attention_forward_rows", "attention_backward_rows"],
    );
}

#[test]
fn every_kernel_becomes_msl_for_apples_matrix_units() {
    assert_is_every_kernel(
        translate_all(natively, &DType::ALL, |properties| {
            let hardware = &mut properties.hardware;
            hardware.max_shared_memory_size = 32 << 10;
            hardware.plane_size_min = 32;
            hardware.plane_size_max = 32;
            let [a_type, cd_type] = [DType::F16, DType::F32].map(DType::elem);
            let shape = MmaConfig { a_type, b_type: a_type, cd_type, m: 8, n: 8, k: 8 };
            properties.features.matmul.cmma.insert(shape);
        }),
        &[],
    );
}

/// CUDA pads a buffer to 512 bytes, and the graphics APIs to at most 256.
#[test]
fn tensors_have_all_their_bytes_however_a_backend_pads_the_arena() {
    for (alignment, blocks) in
        [4, 16, 256, 512, 4096].into_iter().flat_map(|alignment| [(alignment, 4), (alignment, 5)])
    {
        let Some((card, _)) = translator(portably, &[DType::F32], alignment, |_| ()) else {
            return;
        };
        let device = tests::open(card, 256 * blocks);
        let tensors = [3, 64 * (blocks as usize - 2), 64]
            .map(|len| Tensor::empty(&device, &[len], DType::F32));
        let mut start = 0;
        for tensor in &tensors {
            let handle = tensor.handle();
            assert_eq!(
                (handle.offset_start, handle.size_in_used()),
                (Some(start), tensor.byte_size() as u64)
            );
            start += tensor.byte_size().next_multiple_of(256) as u64;
        }
    }
}

impl Server for Translator {
    /// With `LORAKILN_KEEP_SHADERS` naming a folder, the sources are written there.
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        let mut log = self.log.lock().unwrap();
        let CubeCount::Static(x, y, z) = count else { unreachable!() };
        if !log.seen.insert(kernel.id()) {
            return;
        }
        let path = kernel.name().split('<').next().unwrap();
        let name = path.rsplit("::").nth(1).unwrap();
        log.names.insert(name.into());
        let translate = std::panic::AssertUnwindSafe(|| (self.translate)(&*kernel, [x, y, z]));
        match std::panic::catch_unwind(translate).unwrap_or(Err("a panic".into())) {
            Err(fault) => log.faults.push(format!("{name}: {fault:.600}")),
            Ok(sources) => {
                for (folder, (extension, source)) in
                    env::var("LORAKILN_KEEP_SHADERS").iter().cycle().zip(sources)
                {
                    fs::write(format!("{folder}/{name}-{}.{extension}", log.seen.len()), source)
                        .unwrap();
                }
            }
        }
    }

    fn read(
        &mut self,
        parts: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let zeros = |part: &CopyDescriptor| {
            Bytes::from_bytes_vec(vec![0; part.handle.size_in_used() as usize])
        };
        Box::pin(std::future::ready(Ok(parts.iter().map(zeros).collect())))
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        _: ManagedMemoryHandle,
        _: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        Ok(())
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("nothing is timed")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("nothing is timed")
    }
}

impl ServerStorage for Translator {
    type Storage = <WgpuServer<WgslCompiler> as ServerStorage>::Storage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<<Self::Storage as ComputeStorage>::Resource>, ServerError> {
        unreachable!("it has no memory")
    }
}

impl ServerCommunication for Translator {}

impl DeviceService for Translator {
    fn init(_: DeviceId) -> Self {
        unreachable!("it is given to its client")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}
