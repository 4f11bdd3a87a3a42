//! The few calls of MPI 3 that lorakiln makes, into a library that is loaded at run time.
//!
//! The standard fixes the calls and not their binary form. Open MPI's handles are the addresses of
//! its own objects. Those of MPICH, Intel MPI and MS-MPI are the same constant integers. A status
//! and a request are only ever passed by address, so one buffer of ample size serves both families.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use libloading::Library;

/// What a failed call says.
pub type Result<T = ()> = std::result::Result<T, String>;

/// These have one value in both families.
pub const ANY_TAG: c_int = -1;
const THREAD_SERIALIZED: c_int = 2;
const SUCCESS: c_int = 0;
/// No less than either family's `MPI_MAX_ERROR_STRING`.
const MAX_ERROR_STRING: usize = 1024;

/// `MPI_COMM_WORLD`, `MPI_BYTE` and `MPI_ERRORS_RETURN`.
const OPEN_MPI_HANDLES: [&str; 3] =
    ["ompi_mpi_comm_world", "ompi_mpi_byte", "ompi_mpi_errors_return"];
const MPICH_HANDLES: [c_int; 3] = [0x4400_0000, 0x4c00_010d, 0x5400_0001];

#[derive(Default)]
#[repr(transparent)]
pub struct Request(u64);
type Status = [u64; 8];

/// No two threads may call it at once.
pub trait Mpi: Send {
    /// Returns this process's rank, and the number of ranks. It waits for all of them.
    fn init(&self) -> Result<(usize, usize)>;

    /// Begins a send, which is complete only once its receiver has begun to take it.
    ///
    /// # Safety
    /// `bytes` must stay where they are until the request is complete.
    unsafe fn send(&self, bytes: &[u8], to: usize, tag: c_int) -> Result<Request>;

    /// The length of the next message with this `tag`, if it has come.
    fn probe(&self, from: usize, tag: c_int) -> Result<Option<usize>>;

    /// # Safety
    /// As for [`Self::send`], and nothing may touch `bytes` until then.
    unsafe fn receive(&self, bytes: &mut [u8], from: usize, tag: c_int) -> Result<Request>;

    fn barrier(&self) -> Result<Request>;

    fn is_complete(&self, request: &mut Request) -> Result<bool>;

    /// For the thread that called [`Self::init`].
    fn finalize(&self);

    /// Has the launcher end every rank.
    fn abort(&self, status: u8);
}

pub fn load(file: &Path) -> Result<Box<dyn Mpi>> {
    let describe = |error: libloading::Error| {
        error.source().map_or_else(|| error.to_string(), ToString::to_string)
    };
    // It starts threads of its own, so it is never unloaded.
    let library: &Library = Box::leak(Box::new(open(file).map_err(describe)?));
    // SAFETY: only the symbol's address is taken.
    let address =
        |name: &str| unsafe { library.get::<*const c_void>(name) }.map(|at| at.expose_provenance());
    let calls = match OPEN_MPI_HANDLES.map(address) {
        [Ok(world), Ok(byte), Ok(handler)] => Calls::of(library, [world, byte, handler]),
        _ => Calls::of(library, MPICH_HANDLES),
    };
    calls.map_err(describe)
}

/// Open MPI's plugins take their symbols from it.
#[cfg(unix)]
fn open(file: &Path) -> std::result::Result<Library, libloading::Error> {
    use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};
    // SAFETY: an MPI library does nothing as it loads.
    unsafe { unix::Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL) }.map(Into::into)
}

#[cfg(not(unix))]
fn open(file: &Path) -> std::result::Result<Library, libloading::Error> {
    // SAFETY: an MPI library does nothing as it loads.
    unsafe { Library::new(file) }
}

type Transfer<Buffer, H> =
    unsafe extern "system" fn(Buffer, c_int, H, c_int, c_int, H, *mut Request) -> c_int;

/// `H` is the family's type of handle.
struct Calls<H> {
    world: H,
    byte: H,
    errors_return: H,
    init_thread: unsafe extern "system" fn(*mut c_void, *mut c_void, c_int, *mut c_int) -> c_int,
    comm_set_errhandler: unsafe extern "system" fn(H, H) -> c_int,
    comm_rank: unsafe extern "system" fn(H, *mut c_int) -> c_int,
    comm_size: unsafe extern "system" fn(H, *mut c_int) -> c_int,
    issend: Transfer<*const u8, H>,
    irecv: Transfer<*mut u8, H>,
    iprobe: unsafe extern "system" fn(c_int, c_int, H, *mut c_int, *mut Status) -> c_int,
    get_count: unsafe extern "system" fn(*const Status, H, *mut c_int) -> c_int,
    ibarrier: unsafe extern "system" fn(H, *mut Request) -> c_int,
    test: unsafe extern "system" fn(*mut Request, *mut c_int, *mut Status) -> c_int,
    error_string: unsafe extern "system" fn(c_int, *mut c_char, *mut c_int) -> c_int,
    finalize: unsafe extern "system" fn() -> c_int,
    abort: unsafe extern "system" fn(H, c_int) -> c_int,
}

impl<H: Copy + Send + 'static> Calls<H> {
    fn of(
        library: &'static Library,
        [world, byte, errors_return]: [H; 3],
    ) -> std::result::Result<Box<dyn Mpi>, libloading::Error> {
        // SAFETY: each field has the signature that the standard gives its call.
        unsafe {
            Ok(Box::new(Self {
                world,
                byte,
                errors_return,
                init_thread: *library.get("MPI_Init_thread")?,
                comm_set_errhandler: *library.get("MPI_Comm_set_errhandler")?,
                comm_rank: *library.get("MPI_Comm_rank")?,
                comm_size: *library.get("MPI_Comm_size")?,
                issend: *library.get("MPI_Issend")?,
                irecv: *library.get("MPI_Irecv")?,
                iprobe: *library.get("MPI_Iprobe")?,
                get_count: *library.get("MPI_Get_count")?,
                ibarrier: *library.get("MPI_Ibarrier")?,
                test: *library.get("MPI_Test")?,
                error_string: *library.get("MPI_Error_string")?,
                finalize: *library.get("MPI_Finalize")?,
                abort: *library.get("MPI_Abort")?,
            }))
        }
    }

    fn check(&self, code: c_int) -> Result {
        if code == SUCCESS {
            return Ok(());
        }
        let mut text = [0u8; MAX_ERROR_STRING + 1];
        // SAFETY: the buffer has room for the longest text.
        unsafe { (self.error_string)(code, text.as_mut_ptr().cast(), &mut 0) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(text.lines().next().unwrap_or_default().into())
    }
}

fn count(bytes: &[u8]) -> Result<c_int> {
    bytes.len().try_into().map_err(|_| "a message is larger than 2 GiB".into())
}

// SAFETY, for each call below: its pointers are to live values of the types that it expects, and its
// handles are the library's own.
impl<H: Copy + Send + 'static> Mpi for Calls<H> {
    fn init(&self) -> Result<(usize, usize)> {
        let [mut provided, mut rank, mut size] = [0; 3];
        let none = ptr::null_mut();
        self.check(unsafe { (self.init_thread)(none, none, THREAD_SERIALIZED, &mut provided) })?;
        if provided < THREAD_SERIALIZED {
            self.finalize();
            return Err("it was built without support for threads".into());
        }
        self.check(unsafe { (self.comm_set_errhandler)(self.world, self.errors_return) })?;
        self.check(unsafe { (self.comm_rank)(self.world, &mut rank) })?;
        self.check(unsafe { (self.comm_size)(self.world, &mut size) })?;
        Ok((rank as usize, size as usize))
    }

    unsafe fn send(&self, bytes: &[u8], to: usize, tag: c_int) -> Result<Request> {
        let Self { issend, byte, world, .. } = *self;
        let mut request = Request::default();
        let count = count(bytes)?;
        let code =
            unsafe { issend(bytes.as_ptr(), count, byte, to as c_int, tag, world, &mut request) };
        self.check(code).map(|()| request)
    }

    fn probe(&self, from: usize, tag: c_int) -> Result<Option<usize>> {
        let mut status = Status::default();
        let [mut has_come, mut len] = [0; 2];
        self.check(unsafe {
            (self.iprobe)(from as c_int, tag, self.world, &mut has_come, &mut status)
        })?;
        if has_come == 0 {
            return Ok(None);
        }
        self.check(unsafe { (self.get_count)(&status, self.byte, &mut len) })?;
        Ok(Some(len as usize))
    }

    unsafe fn receive(&self, bytes: &mut [u8], from: usize, tag: c_int) -> Result<Request> {
        let Self { irecv, byte, world, .. } = *self;
        let mut request = Request::default();
        let count = count(bytes)?;
        let code = unsafe {
            irecv(bytes.as_mut_ptr(), count, byte, from as c_int, tag, world, &mut request)
        };
        self.check(code).map(|()| request)
    }

    fn barrier(&self) -> Result<Request> {
        let mut request = Request::default();
        self.check(unsafe { (self.ibarrier)(self.world, &mut request) }).map(|()| request)
    }

    fn is_complete(&self, request: &mut Request) -> Result<bool> {
        let mut is_complete = 0;
        self.check(unsafe { (self.test)(request, &mut is_complete, &mut Status::default()) })?;
        Ok(is_complete != 0)
    }

    fn finalize(&self) {
        unsafe { (self.finalize)() };
    }

    fn abort(&self, status: u8) {
        unsafe { (self.abort)(self.world, status.into()) };
    }
}
