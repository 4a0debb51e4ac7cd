//! What the measurements mean.

use burn_ddp_allreduce::internal::Equipment;

use super::measure::Link;

/// A part is slow below this share of the typical one.
const SLOW: f64 = 0.5;

pub fn all(ranks: &[Equipment], links: &[Link], products: &[f64]) -> Vec<String> {
    let name = |rank: usize| format!("rank {rank} on {}", ranks[rank].host);
    let mut findings = Vec::new();
    // Rank 0 may be on the CPU, or on another kind of GPU than the one with a problem.
    for problem in ranks.iter().flat_map(|own| &own.problems) {
        if !findings.contains(problem) {
            findings.push(problem.clone());
        }
    }
    // A network is slower than a machine's own bus, so each kind is held against its like.
    let is_inside = |link: &Link| ranks[link.from].host == ranks[link.to].host;
    for link in links {
        let alike = links.iter().filter(|other| is_inside(other) == is_inside(link));
        if let Some(share) = slow_share(link.speed, alike.map(|other| other.speed)) {
            let cure = if is_inside(link) {
                "`nvidia-smi topo -m`, and what else runs there"
            } else {
                "the cables, and which interface is in use"
            };
            findings.push(format!(
                "the link from {} to {} has {share:.0}% of the usual speed: check {cure}",
                name(link.from),
                name(link.to)
            ));
        }
    }
    for (rank, own) in ranks.iter().enumerate() {
        if let Some(share) = slow_share(products[rank], products.iter().copied()) {
            findings.push(format!(
                "{} computes at {share:.0}% of the usual speed, and every step will wait for it: check its \
                 clocks, its cores, and what else runs there",
                name(rank)
            ));
        }
        let has_same_gpu = |other: &Equipment| {
            other.gpu.as_ref().zip(own.gpu.as_ref()).is_some_and(|(theirs, ours)| theirs.1 == ours.1)
        };
        if let Some(first) = ranks[..rank].iter().position(has_same_gpu) {
            findings.push(format!(
                "ranks {first} and {rank} share a GPU, so they take turns: start one rank for each GPU"
            ));
        }
        if own.transport != ranks[0].transport {
            findings.push(format!(
                "{} has {}, but rank 0 has {}: install the same everywhere",
                name(rank),
                own.transport,
                ranks[0].transport
            ));
        }
    }
    findings
}

/// `speed` in per cent of the median, if that is slow. Of two, the faster is the median.
fn slow_share(speed: f64, all: impl Iterator<Item = f64>) -> Option<f64> {
    let mut all = Vec::from_iter(all);
    all.sort_by(f64::total_cmp);
    Some(speed / all[all.len() / 2]).filter(|share| *share < SLOW).map(|share| 100.0 * share)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two machines of two ranks.
    fn findings(gpus: &str, links: [f64; 4], products: [f64; 4]) -> Vec<String> {
        let rank = |(rank, id): (usize, char)| Equipment {
            host: format!("n{}", rank / 2),
            gpu: Some((0, id.into())),
            ..Equipment::default()
        };
        let links = [0, 1, 2, 3].map(|from| Link { from, to: (from + 1) % 4, speed: links[from] });
        all(&Vec::from_iter(gpus.chars().enumerate().map(rank)), &links, &products)
    }

    #[test]
    fn a_problem_of_any_rank_is_a_finding_once() {
        let mut ranks = vec![Equipment::default(); 3];
        ranks[1..].iter_mut().for_each(|own| own.problems = vec!["attention crashed".into()]);
        assert_eq!(all(&ranks, &[], &[50.0; 3]), ["attention crashed"]);
    }

    #[test]
    fn only_a_part_that_is_slow_for_its_kind_is_named() {
        let links = [300.0, 25.0, 280.0, 24.0];
        let products = [50.0, 48.0, 51.0, 45.0];
        assert_eq!(findings("abcd", links, products), [""; 0]);
        for (found, start) in [
            (
                findings("abcd", [300.0, 25.0, 280.0, 5.0], products),
                "the link from rank 3 on n1 to rank 0 on n0 has 20%",
            ),
            (findings("abcd", links, [50.0, 50.0, 10.0, 50.0]), "rank 2 on n1 computes at 20%"),
            (findings("abcc", links, products), "ranks 2 and 3 share a GPU"),
        ] {
            assert!(found.len() == 1 && found[0].starts_with(start), "{found:?}");
        }
    }
}
