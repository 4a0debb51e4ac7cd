//! Fetches an archive once. A file under its final name has always passed its checksum.

use std::fs::Permissions;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Certificate;
use reqwest::blocking::Client;
use sha2::{Digest, Sha256};

use super::Edition;

/// The download's size limit, well above either archive's size.
const MOST_BYTES: u64 = 200_000_000;
const LONGEST_SILENCE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 30 });

pub(super) fn ensure(edition: Edition, place: &Path, mirror: &str) -> Result<()> {
    let sha256 = match edition {
        Edition::Cifar10 => "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        Edition::Cifar100 => "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    };
    ensure_with_sum(edition, place, mirror, sha256)
}

fn ensure_with_sum(edition: Edition, place: &Path, mirror: &str, sha256: &str) -> Result<()> {
    if edition.locate(place).is_some() {
        return Ok(());
    }
    let target = if place.extension().is_some_and(|extension| extension == "gz") {
        place.into()
    } else {
        place.join(edition.archive())
    };
    let url = format!("{}/{}", mirror.trim_end_matches('/'), edition.archive());
    // A closed pipe must not end the run.
    let _ = writeln!(std::io::stdout(), "downloading {url}");
    fetch(&url, &std::path::absolute(target)?, sha256).with_context(|| format!("could not download {url}"))
}

fn fetch(url: &str, target: &Path, sha256: &str) -> Result<()> {
    let folder = target.parent().context("the target has no folder")?;
    std::fs::create_dir_all(folder)?;
    let draft = || tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    // A folder that cannot be written fails before the download.
    drop(draft()?);
    let archive = receive(url)?;
    let found = format!("{:x}", Sha256::digest(&archive));
    ensure!(found == sha256, "its SHA-256 is {found}, not {sha256}");
    let mut file = draft()?;
    file.write_all(&archive)?;
    file.persist(target)?;
    Ok(())
}

/// Downloads into memory, so that an interrupted download leaves nothing behind.
fn receive(url: &str) -> Result<Vec<u8>> {
    // A slim container has no certificates of its own.
    let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| Certificate::from_der(root));
    let client = Client::builder().tls_certs_merge(roots.collect::<Result<Vec<_>, _>>()?);
    // The blocking client's deadline is for each read.
    let client = client.timeout(LONGEST_SILENCE).build()?;
    let mut archive = Vec::new();
    client.get(url).send()?.error_for_status()?.take(MOST_BYTES).read_to_end(&mut archive)?;
    Ok(archive)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use burn_ddp_testkit::{assert_mentions, scratch};

    use super::*;

    /// The client refuses a reply that comes before its request.
    fn read_request(stream: &std::net::TcpStream) {
        BufReader::new(stream).lines().map_while(Result::ok).find(String::is_empty);
    }

    /// Answers one request with each reply, and returns its address.
    fn serve(replies: &'static [&str]) -> String {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for (reply, mut stream) in replies.iter().zip(listener.incoming().flatten()) {
                read_request(&stream);
                let (status, rest) = reply.split_once('\n').unwrap();
                write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n{rest}").unwrap();
            }
        });
        address
    }

    #[test]
    fn a_server_that_stalls_is_given_up_and_no_file_exists_meanwhile() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mirror = format!("http://{}", listener.local_addr().unwrap());
        let folder = scratch();
        let server = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            read_request(&stream);
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nima").unwrap();
            std::thread::sleep(LONGEST_SILENCE / 3);
            (folder.read_dir().unwrap().count(), stream)
        });
        let error = ensure_with_sum(Edition::Cifar10, &scratch(), &mirror, "").unwrap_err();
        assert_mentions(format!("{error:#}"), &["timed out"]);
        assert_eq!(server.join().unwrap().0, 0);
    }

    #[test]
    fn a_download_follows_redirects_happens_once_and_leaves_nothing_if_it_fails() {
        let mirror = serve(&[
            "404 Not Found\nContent-Length: 0\r\n\r\n",
            "200 OK\nContent-Length: 6\r\n\r\nima",
            "200 OK\nContent-Length: 6\r\n\r\nforged",
            "302 Found\nLocation: /moved\r\nContent-Length: 0\r\n\r\n",
            "200 OK\nContent-Length: 6\r\n\r\nimages",
        ]);
        let download = || {
            ensure_with_sum(Edition::Cifar10, &scratch(), &mirror, &format!("{:x}", Sha256::digest("images")))
        };
        for cause in ["404", "could not download", "SHA-256"] {
            assert_mentions(format!("{:#}", download().unwrap_err()), &[cause]);
            assert_eq!(scratch().read_dir().unwrap().count(), 0);
        }
        // The server has no reply left for a second download.
        download().and_then(|()| download()).unwrap();
        assert_eq!(std::fs::read(scratch().join("cifar-10-binary.tar.gz")).unwrap(), b"images");
    }
}
