//! Finds CUDA's run-time compiler and its headers wherever an installer, conda or pip put them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use super::Driver;

/// Major and minor.
pub type Version = [u32; 2];

/// Where a root may have them. pip's packages for CUDA 12 each have a folder of their own.
const LIBRARIES: &str =
    "lib64 lib lib/*-linux-gnu targets/*/lib bin bin/x64 bin/x86_64 */lib */bin";
const HEADERS: &str =
    "include targets/*/include cuda_runtime/include cuda_nvcc/include cuda_cccl/include";

#[derive(Debug, PartialEq)]
pub struct Toolkit {
    pub version: Version,
    pub compiler: PathBuf,
    /// The compiler loads this by its name.
    pub builtins: PathBuf,
    pub cublas: Option<PathBuf>,
    pub headers: Vec<PathBuf>,
}

impl Toolkit {
    /// The first under `roots` that is whole and that `driver` can use.
    pub fn find(roots: &[PathBuf], driver: Driver) -> Option<Self> {
        let all = roots.iter().flat_map(|root| {
            let folders = expand(root, LIBRARIES);
            let builtins = folders.iter().flat_map(|folder| expand(folder, "*nvrtc-builtins*"));
            Vec::from_iter(builtins.filter_map(|builtins| Self::around(builtins, root, &folders)))
        });
        all.into_iter().find(|toolkit| driver.suits(toolkit.version))
    }

    fn around(builtins: PathBuf, root: &Path, folders: &[PathBuf]) -> Option<Self> {
        let version @ [major, _] = version(builtins.file_name()?.to_str()?)?;
        let first = |folders: &[PathBuf], names: [String; 2]| {
            let paths =
                folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
            paths.into_iter().find(|path| path.is_file())
        };
        let compiler = first(
            &[builtins.parent()?.into()],
            [format!("libnvrtc.so.{major}"), format!("nvrtc64_{major}0_0.dll")],
        )?;
        let cublas =
            first(folders, [format!("libcublasLt.so.{major}"), format!("cublasLt64_{major}.dll")]);
        let mut headers = expand(root, HEADERS);
        let has = |folder: &PathBuf, name: &str| folder.join(name).is_file();
        let is_whole = |folders: &[PathBuf]| {
            let names = ["cuda_runtime.h", "cuda_fp16.h", "mma.h", "crt/mma.h"];
            names.iter().all(|name| folders.iter().any(|folder| has(folder, name)))
        };
        if let Some(whole) = headers.chunks(1).find(|one| is_whole(one)) {
            headers = whole.into();
        }
        let is_of_this_version = |folder: &PathBuf| {
            let text = fs::read_to_string(folder.join("cuda_runtime_api.h")).unwrap_or_default();
            let number = text.split("#define CUDART_VERSION").nth(1);
            let number =
                number.and_then(|rest| rest.split_whitespace().next()?.parse::<u32>().ok());
            number.is_some_and(|number| number / 1000 == major)
        };
        (is_whole(&headers) && headers.iter().any(is_of_this_version)).then_some(Self {
            version,
            compiler,
            builtins,
            cublas,
            headers,
        })
    }
}

/// Of `libnvrtc-builtins.so.12.8` or `nvrtc-builtins64_128.dll`.
fn version(name: &str) -> Option<Version> {
    let (major, minor) = match name.strip_prefix("libnvrtc-builtins.so.") {
        Some(numbers) => numbers.split_once('.')?,
        None => {
            name.strip_prefix("nvrtc-builtins64_")?.strip_suffix(".dll")?.split_at_checked(2)?
        }
    };
    Some([major.parse().ok()?, minor.parse().ok()?])
}

/// Where toolkits may be, with what the user has named or activated first.
pub fn roots(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    roots_for(env::current_exe().ok(), variable)
}

fn roots_for(
    program: Option<PathBuf>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Vec<PathBuf> {
    const WITHIN: &str =
        ". Library lib/python*/*-packages/nvidia lib/python*/*-packages/nvidia/cu1*
        Lib/site-packages/nvidia Lib/site-packages/nvidia/cu1*
        site-packages/nvidia site-packages/nvidia/cu1*";
    /// On Windows, uv and pipx put a copy of a program on the path, and keep its environment here.
    const TOOLS: [(&str, &str); 3] = [
        ("APPDATA", "uv/tools/lorakiln uv/data/tools/lorakiln"),
        ("USERPROFILE", "pipx/venvs/lorakiln"),
        ("LOCALAPPDATA", "pipx/pipx/venvs/lorakiln"),
    ];
    let path = |name: &str| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let named = ["CUDA_PATH", "CUDA_HOME", "CUDA_ROOT", "CONDA_PREFIX", "VIRTUAL_ENV"];
    let mut prefixes: Vec<_> = named.into_iter().filter_map(path).collect();
    prefixes.extend(installed_in(program));
    for (name, environments) in TOOLS {
        prefixes.extend(path(name).iter().flat_map(|folder| expand(folder, environments)));
    }
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        let list = variable(name).unwrap_or_default();
        let folders = env::split_paths(&list).filter(|folder| folder.is_absolute());
        // Python for Windows is on the path with its prefix itself.
        let is_prefix = |folder: &Path| folder.join("python.exe").exists();
        prefixes.extend(folders.filter_map(|folder| {
            if is_prefix(&folder) { Some(folder) } else { folder.parent().map(Into::into) }
        }));
    }
    for folder in path("ProgramFiles").iter() {
        prefixes.extend(expand(&folder.join("NVIDIA GPU Computing Toolkit/CUDA"), "v*"));
    }
    prefixes.extend(path("HOME").map(|home| home.join(".local")));
    if cfg!(target_os = "linux") {
        prefixes.extend(expand(Path::new("/"), "usr/local/cuda* opt/cuda* usr/local usr"));
    }
    let mut roots: Vec<PathBuf> = Vec::new();
    for root in prefixes.iter().flat_map(|prefix| expand(prefix, WITHIN)) {
        let root = std::path::absolute(root).unwrap_or_default();
        // The top of a disk has every folder below it.
        if !roots.contains(&root) && root.parent().is_some() {
            roots.push(root);
        }
    }
    roots
}

/// The environments that hold `program`, or what it is a link to, among their commands. A program
/// that only lies in some folder, such as that for downloads, takes no libraries from around it.
fn installed_in(program: Option<PathBuf>) -> impl Iterator<Item = PathBuf> {
    const MAX_LINKS: usize = 8;
    let target = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    iter::successors(program, target).take(MAX_LINKS).filter_map(|program| {
        let folder = program
            .parent()
            .filter(|folder| folder.ends_with("bin") || folder.ends_with("Scripts"));
        folder?.parent().map(Into::into)
    })
}

/// What exists of the paths in `patterns`, in whose names `*` stands for anything. Among the
/// matches of one, higher versions come first.
fn expand(root: &Path, patterns: &str) -> Vec<PathBuf> {
    let step = |found: Vec<PathBuf>, name: &str| -> Vec<PathBuf> {
        if !name.contains('*') {
            return found.iter().map(|path| path.join(name)).filter(|path| path.exists()).collect();
        }
        let entries = found.iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten());
        let matching =
            entries.flatten().filter(|entry| matches(name, &entry.file_name().to_string_lossy()));
        let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
        paths.sort_by(|a, b| b.cmp(a));
        paths
    };
    let one = |pattern: &str| pattern.split('/').fold(vec![root.into()], step);
    patterns.split_whitespace().flat_map(one).collect()
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(start).is_some_and(|name| {
        (0..=name.len()).filter_map(|skip| name.get(skip..)).any(|end| matches(rest, end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn install(root: &Path, libraries: &str, headers: [&str; 2], [major, minor]: Version) {
        let names = match libraries.contains("bin") {
            true => {
                [format!("nvrtc64_{major}0_0.dll"), format!("nvrtc-builtins64_{major}{minor}.dll")]
            }
            false => {
                [format!("libnvrtc.so.{major}"), format!("libnvrtc-builtins.so.{major}.{minor}")]
            }
        };
        let runtime = ["cuda_runtime.h", "cuda_runtime_api.h", "cuda_fp16.h", "mma.h"];
        let files = names.iter().map(|name| root.join(libraries).join(name));
        let files = files.chain(runtime.map(|name| root.join(headers[0]).join(name)));
        for file in files.chain([root.join(headers[1]).join("crt/mma.h")]) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("#define CUDART_VERSION  {major}0{minor}0\n")).unwrap();
        }
    }

    fn found(variable: &str, value: &Path, driver: Driver, within: &Path) -> Option<Version> {
        let mut roots = roots(|name| (name == variable).then(|| value.into()));
        roots.retain(|root| root.starts_with(within));
        Toolkit::find(&roots, driver).map(|toolkit| toolkit.version)
    }

    #[test]
    fn toolkits_are_found_as_installers_conda_and_pip_lay_them_out() {
        let whole = ["include"; 2];
        let split = ["cuda_runtime/include", "cuda_nvcc/include"];
        let target = "targets/x86_64-linux/include";
        let driver = Driver { version: [13, 2], capability: [8, 6] };
        for (variable, value, root, libraries, headers, version) in [
            ("CUDA_HOME", "", "", "lib64", whole, [12, 4]),
            ("PATH", "bin", "", "lib/x86_64-linux-gnu", whole, [12, 0]),
            ("ProgramFiles", "", "NVIDIA GPU Computing Toolkit/CUDA/v12.8", "bin", whole, [12, 8]),
            (
                "ProgramFiles",
                "",
                "NVIDIA GPU Computing Toolkit/CUDA/v13.0",
                "bin/x64",
                whole,
                [13, 0],
            ),
            ("CONDA_PREFIX", "", "", "targets/x86_64-linux/lib", [target; 2], [13, 1]),
            ("CONDA_PREFIX", "", "Library", "bin", whole, [12, 9]),
            (
                "VIRTUAL_ENV",
                "",
                "lib/python3.12/site-packages/nvidia",
                "cuda_nvrtc/lib",
                split,
                [12, 8],
            ),
            ("VIRTUAL_ENV", "", "Lib/site-packages/nvidia", "cuda_nvrtc/bin", split, [12, 6]),
            (
                "APPDATA",
                "",
                "uv/tools/lorakiln/Lib/site-packages/nvidia",
                "cuda_nvrtc/bin",
                split,
                [12, 8],
            ),
            ("HOME", "", ".local/lib/python3.11/site-packages/nvidia/cu13", "lib", whole, [13, 2]),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path();
            let root = folder.path().join(root);
            install(&root, libraries, headers, version);
            assert_eq!(found(variable, &top.join(value), driver, top), Some(version), "{root:?}");
            fs::remove_file(root.join(headers[1]).join("crt/mma.h")).unwrap();
            assert_eq!(found(variable, &top.join(value), driver, top), None);
        }
    }

    #[test]
    fn the_packages_of_the_programs_own_environment_are_found_though_it_is_not_active() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path();
        let split = ["cuda_runtime/include", "cuda_nvcc/include"];
        let found = |program: &str| {
            let mut roots = roots_for(Some(top.join(program)), |_| None);
            roots.retain(|root| root.starts_with(top));
            let driver = Driver { version: [13, 2], capability: [8, 6] };
            Toolkit::find(&roots, driver).map(|toolkit| toolkit.version)
        };
        let packages = top.join("unix/lib/python3.12/site-packages/nvidia");
        install(&packages, "cuda_nvrtc/lib", split, [12, 8]);
        install(&top.join("windows/Lib/site-packages/nvidia"), "cuda_nvrtc/bin", split, [12, 6]);
        install(&top.join("user/site-packages/nvidia"), "cuda_nvrtc/bin", split, [12, 4]);
        assert_eq!(found("unix/bin/lorakiln"), Some([12, 8]));
        assert_eq!(found("windows/Scripts/lorakiln.exe"), Some([12, 6]));
        assert_eq!(found("user/Scripts/lorakiln.exe"), Some([12, 4]));
        assert_eq!(found("unix/downloads/lorakiln"), None);
        assert_eq!(found("other/bin/lorakiln"), None);
        #[cfg(unix)]
        {
            for folder in ["other/bin", "unix/bin"] {
                fs::create_dir_all(top.join(folder)).unwrap();
            }
            let link = top.join("other/bin/lorakiln");
            std::os::unix::fs::symlink("../../unix/bin/lorakiln", link).unwrap();
            assert_eq!(found("other/bin/lorakiln"), Some([12, 8]));
        }
    }

    #[test]
    fn the_newest_toolkit_that_suits_the_driver_and_the_card_is_taken() {
        let folder = tempfile::tempdir().unwrap();
        for version @ [major, minor] in [[12, 4], [12, 8], [13, 0]] {
            let root = format!("NVIDIA GPU Computing Toolkit/CUDA/v{major}.{minor}");
            install(&folder.path().join(root), "bin", ["include"; 2], version);
        }
        let taken = |version, capability| {
            found("ProgramFiles", folder.path(), Driver { version, capability }, folder.path())
        };
        assert_eq!(taken([13, 0], [8, 9]), Some([13, 0]));
        assert_eq!(taken([13, 0], [6, 1]), Some([12, 8]));
        assert_eq!(taken([12, 6], [8, 9]), Some([12, 4]));
        assert_eq!(taken([12, 6], [12, 0]), None);
        assert_eq!(taken([11, 8], [7, 5]), None);
    }
}
