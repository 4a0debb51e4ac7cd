//! An MPI library that is loaded at run time: MPICH or one of its derivatives, or Open MPI.

use std::ffi::{CStr, c_char, c_int, c_void};

use burn::tensor::DType;
use burn_ddp_kernels::c_functions;
use burn_ddp_kernels::c_library::Loaded;

/// One of MPI's objects. It is a 32-bit integer in MPICH, and an address in Open MPI.
///
/// One type serves both on a 64-bit, little-endian machine. There an argument takes a whole register or stack slot
/// either way, and a zeroed `usize` can receive either.
pub(super) type Handle = usize;
/// `MPI_User_function`.
pub(super) type Combine = unsafe extern "C" fn(*const c_void, *mut c_void, *const c_int, *const Handle);

type Data = *mut c_void;
type Counts = *const c_int;
type Out = *mut Handle;

pub(super) const THREAD_SERIALIZED: c_int = 2;
/// The longest text that either library writes.
const MOST_TEXT: usize = 8192;

const OTHER_INTERFACE: &str = "its binary interface is neither MPICH's nor Open MPI's, as is the case for \
    `libmpi_abi`: name the same package's `libmpi` instead, or run `pip install mpich` and name none";

c_functions! {
    required {
        version = "MPI_Get_library_version"(*mut c_char, *mut c_int) -> c_int;
        error_string = "MPI_Error_string"(c_int, *mut c_char, *mut c_int) -> c_int;
        init_thread = "MPI_Init_thread"(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int;
        finalize = "MPI_Finalize"() -> c_int;
        comm_rank = "MPI_Comm_rank"(Handle, *mut c_int) -> c_int;
        comm_size = "MPI_Comm_size"(Handle, *mut c_int) -> c_int;
        set_errhandler = "MPI_Comm_set_errhandler"(Handle, Handle) -> c_int;
        comm_group = "MPI_Comm_group"(Handle, Out) -> c_int;
        group_incl = "MPI_Group_incl"(Handle, c_int, Counts, Out) -> c_int;
        group_free = "MPI_Group_free"(Out) -> c_int;
        comm_create_group = "MPI_Comm_create_group"(Handle, Handle, c_int, Out) -> c_int;
        comm_free = "MPI_Comm_free"(Out) -> c_int;
        op_create = "MPI_Op_create"(Combine, c_int, Out) -> c_int;
        test = "MPI_Test"(Out, *mut c_int, Data) -> c_int;
        probe = "MPI_Iprobe"(c_int, c_int, Handle, *mut c_int, Data) -> c_int;
        all_reduce = "MPI_Iallreduce"(Data, Data, c_int, Handle, Handle, Handle, Out) -> c_int;
        reduce_scatter = "MPI_Ireduce_scatter"(Data, Data, Counts, Handle, Handle, Handle, Out) -> c_int;
        all_gather = "MPI_Iallgatherv"(Data, c_int, Handle, Data, Counts, Counts, Handle, Handle, Out) -> c_int;
        broadcast = "MPI_Ibcast"(Data, c_int, Handle, c_int, Handle, Out) -> c_int;
        send = "MPI_Isend"(Data, c_int, Handle, c_int, c_int, Handle, Out) -> c_int;
        receive = "MPI_Irecv"(Data, c_int, Handle, c_int, c_int, Handle, Out) -> c_int;
    }
}

/// The two binary interfaces that we can call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Family {
    Mpich,
    OpenMpi,
}

/// Each type, with its handle in MPICH's `mpi.h` and the symbol that is its handle in Open MPI.
const DATATYPES: [(DType, Handle, &str); 10] = [
    (DType::F64, 0x4c00_080b, "ompi_mpi_double"),
    (DType::F32, 0x4c00_040a, "ompi_mpi_float"),
    (DType::I64, 0x4c00_083a, "ompi_mpi_int64_t"),
    (DType::I32, 0x4c00_0439, "ompi_mpi_int32_t"),
    (DType::I16, 0x4c00_0238, "ompi_mpi_int16_t"),
    (DType::I8, 0x4c00_0137, "ompi_mpi_int8_t"),
    (DType::U64, 0x4c00_083e, "ompi_mpi_uint64_t"),
    (DType::U32, 0x4c00_043d, "ompi_mpi_uint32_t"),
    (DType::U16, 0x4c00_023c, "ompi_mpi_uint16_t"),
    (DType::U8, 0x4c00_013b, "ompi_mpi_uint8_t"),
];

pub(super) struct Library {
    pub(super) call: Functions,
    pub(super) family: Family,
    pub(super) world: Handle,
    pub(super) errors_return: Handle,
    pub(super) sum: Handle,
    pub(super) max: Handle,
    datatypes: Vec<(DType, Handle)>,
}

impl Library {
    /// # Safety
    /// It must be an MPI library, if it has MPI's functions.
    pub(super) unsafe fn new(loaded: Loaded) -> Result<Self, String> {
        if !cfg!(all(target_pointer_width = "64", target_endian = "little")) {
            return Err("MPI is supported only on 64-bit, little-endian machines".into());
        }
        // SAFETY: the caller vouches for the library, and the signatures are the standard's.
        let call = unsafe { Functions::find(&|name| loaded.find(name)) }?;
        // Each of these is named in its family's `mpi.h`. With another interface's handles, a call would crash.
        let families = [(Family::OpenMpi, "ompi_mpi_comm_world"), (Family::Mpich, "MPIR_Dup_fn")];
        let (family, _) =
            families.into_iter().find(|(_, symbol)| loaded.find(symbol).is_some()).ok_or(OTHER_INTERFACE)?;
        let handle = |in_mpich: Handle, symbol: &str| match family {
            Family::Mpich => Ok(in_mpich),
            Family::OpenMpi => {
                loaded.find(symbol).map(|address| address as Handle).ok_or(format!("it has no {symbol}"))
            }
        };
        let datatype =
            |(dtype, in_mpich, symbol): &(DType, Handle, &str)| Ok((*dtype, handle(*in_mpich, symbol)?));
        Ok(Self {
            call,
            family,
            world: handle(0x4400_0000, "ompi_mpi_comm_world")?,
            errors_return: handle(0x5400_0001, "ompi_mpi_errors_return")?,
            sum: handle(0x5800_0003, "ompi_mpi_op_sum")?,
            max: handle(0x5800_0001, "ompi_mpi_op_max")?,
            datatypes: DATATYPES.iter().map(datatype).collect::<Result<_, String>>()?,
        })
    }

    /// MPI has no half-precision types, so those travel as 16-bit integers.
    pub(super) fn datatype(&self, dtype: DType) -> Handle {
        let dtype = match dtype {
            DType::Flex32 => DType::F32,
            DType::F16 | DType::BF16 => DType::U16,
            other => other,
        };
        self.datatypes
            .iter()
            .find(|(known, _)| *known == dtype)
            .expect("the group takes only floats and integers")
            .1
    }

    /// `MPI_IN_PLACE`.
    pub(super) fn in_place(&self) -> Data {
        std::ptr::without_provenance_mut(if self.family == Family::Mpich { usize::MAX } else { 1 })
    }

    /// `MPI_STATUS_IGNORE`.
    pub(super) fn no_status(&self) -> Data {
        std::ptr::without_provenance_mut(if self.family == Family::Mpich { 1 } else { 0 })
    }

    /// Such as `MPICH 5.0.2`. MPI need not have been started.
    pub(super) fn version(&self) -> String {
        // SAFETY: the buffer is as long as the library needs.
        let all = text(|buffer, len| unsafe { (self.call.version)(buffer, len) });
        let first = all.split(['\n', ',']).next().unwrap_or_default();
        first.split_whitespace().filter(|word| *word != "Version:").collect::<Vec<_>>().join(" ")
    }

    /// Turns a call's result into its message.
    ///
    /// # Safety
    /// No other thread may be inside MPI.
    pub(super) unsafe fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the buffer is as long as the library needs, and the caller has MPI to itself.
        Err(text(|buffer, len| unsafe { (self.call.error_string)(code, buffer, len) }))
    }
}

fn text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut buffer = vec![0u8; MOST_TEXT + 1];
    write(buffer.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&buffer).expect("its last byte is zero").to_string_lossy().into_owned()
}
