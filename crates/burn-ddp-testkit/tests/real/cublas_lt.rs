//! cuBLASLt cannot make a handle without a GPU. Given a block of ones as its handle, it still checks a call's arguments,
//! and only then finds no kernel. That is not documented, so CI pins the version. `CUBLASLT_LOG_LEVEL=1` prints reasons.

use std::sync::LazyLock;

use burn_ddp_testkit::cuda::calls::Call;
use burn_ddp_testkit::cuda::cublas_lt::{BATCH, BIAS_POINTER, EPILOGUE, INVALID_VALUE, Matmul, Settings};
use libloading::Library;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use crate::{call, call_by_name, kept_calls, load};

const FINDS_NO_KERNEL: i32 = 15;

static LIBRARY: LazyLock<&Library> = LazyLock::new(|| load("libcublasLt.so.13"));

fn make(kind: &str, settings: &Settings) -> usize {
    let mut made = 0usize;
    let arguments = [&[(&raw mut made) as usize], &settings.arguments[..]].concat();
    // SAFETY: the double was given these arguments by a caller of the same functions.
    unsafe {
        assert_eq!(call_by_name(&LIBRARY, &format!("cublasLt{kind}Create"), &arguments), 0, "{settings:?}");
        for (which, bytes) in &settings.attributes {
            let arguments = [made, *which as usize, bytes.as_ptr() as usize, bytes.len()];
            assert_eq!(
                call_by_name(&LIBRARY, &format!("cublasLt{kind}SetAttribute"), &arguments),
                0,
                "{settings:?}"
            );
        }
    }
    made
}

/// Whether its arguments pass the checks.
fn is_accepted(matmul: &Matmul) -> bool {
    let library = *LIBRARY;
    let handle = vec![1u32; 1 << 18];
    let product = make("MatmulDesc", &matmul.product);
    let [of_a, of_b, of_c, of_d] = matmul.layouts.each_ref().map(|layout| make("MatrixLayout", layout));
    make("MatmulPreference", &matmul.preference);
    let [a, b, c, d] = matmul.addresses;
    let [alpha, beta] = [1.0, f32::from(matmul.reads_c)];
    let status = call!(library.cublasLtMatmul(
        handle.as_ptr(),
        product,
        &raw const alpha,
        a,
        of_a,
        b,
        of_b,
        &raw const beta,
        c,
        of_c,
        d,
        of_d,
        0,
        matmul.workspace,
        matmul.workspace_bytes,
        0
    ));
    assert!([INVALID_VALUE, FINDS_NO_KERNEL].contains(&status), "status {status} for {matmul:?}");
    status == FINDS_NO_KERNEL
}

fn products() -> Vec<Matmul> {
    let mut calls = kept_calls();
    calls.sort_by(|first, second| first.0.cmp(&second.0));
    let products = calls
        .into_iter()
        .filter_map(|(_, call)| if let Call::Matmul(matmul) = call { Some(*matmul) } else { None });
    let products = Vec::from_iter(products);
    assert!(!products.is_empty(), "no product was kept");
    products
}

#[test]
#[ignore = "needs NVIDIA's libraries, and the other tests' calls"]
fn cublas_lt_accepts_every_product() {
    let products = products();
    let refused = Vec::from_iter(products.iter().filter(|matmul| !is_accepted(matmul)));
    assert!(
        refused.is_empty(),
        "it refuses {} of {}, such as {:?}",
        refused.len(),
        products.len(),
        refused[0]
    );
    println!("cuBLASLt accepts {} distinct calls", products.len());
}

fn change_one_argument(matmul: &mut Matmul, rng: &mut ChaCha8Rng) {
    let which = rng.random_range(0..4);
    let address = [0, 9 << 32, (9 << 32) + 1, (9 << 32) + 16, (9 << 32) + 128][rng.random_range(0..5)];
    match rng.random_range(0..10) {
        0 => drop(matmul.product.attributes.insert(BIAS_POINTER, usize::to_le_bytes(address).into())),
        1 => drop(matmul.product.attributes.insert(EPILOGUE, [1u32, 4][which % 2].to_le_bytes().into())),
        2 => matmul.workspace = address,
        3 => matmul.workspace_bytes = 1024,
        4 => matmul.addresses[which] = 0,
        5 => matmul.addresses[2] = matmul.addresses[3],
        6 => matmul.layouts[which].arguments[0] = [0, 2, 14][rng.random_range(0..3)],
        7 => matmul.layouts[which].arguments[rng.random_range(1..4)] += 1,
        // The library does not check a pitch of 0, which the double refuses.
        8 => matmul.layouts[which].arguments[3] = matmul.layouts[which].arguments[3].max(2) - 1,
        _ => drop(matmul.layouts[which].attributes.insert(BATCH, 2u32.to_le_bytes().into())),
    }
}

#[test]
#[ignore = "needs NVIDIA's libraries, and the other tests' calls"]
fn the_double_refuses_the_products_that_cublas_lt_refuses() {
    const CASES: usize = 60_000;
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let (mut refused, mut only_by_the_double) = (0, 0);
    for mut matmul in products().into_iter().cycle().take(CASES) {
        change_one_argument(&mut matmul, &mut rng);
        let is_accepted = is_accepted(&matmul);
        let is_invalid = matmul.status() == INVALID_VALUE;
        assert!(is_accepted || is_invalid, "only the library refuses {matmul:?}");
        only_by_the_double += usize::from(is_accepted && is_invalid);
        refused += usize::from(!is_accepted);
    }
    assert!((CASES / 4..CASES * 3 / 4).contains(&refused), "{refused}");
    // The library leaves some mixes of types, and some layouts of vectors, to its search for a kernel.
    // Without a GPU that search always fails, so its verdict on them is not known. The double refuses them.
    println!("both refuse {refused} of {CASES}, and the double {only_by_the_double} more");
    assert!(only_by_the_double < CASES / 50, "{only_by_the_double}");
}
