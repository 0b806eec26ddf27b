//! Follows a Secret that the kubelet mounts.
//!
//! The files are polled: the kubelet swaps a symlink above them, which a watch on the files misses.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    Certificates, Error, SETTLE, START_TIMEOUT,
    pair::{Pair, Pem},
    served,
};

const POLL: Duration = Duration::from_secs(1);

pub async fn start(dir: PathBuf, host: String) -> Result<Certificates, Error> {
    let deadline = Instant::now() + START_TIMEOUT;
    let (pair, authorities) = loop {
        match load(&dir, &host) {
            Ok(loaded) => break loaded,
            Err(error) if Instant::now() >= deadline => return Err(error),
            Err(error) => tracing::warn!(%error, "waiting for a certificate"),
        }
        sleep(POLL).await;
    };
    let (certificates, served) = Certificates::new(pair)?;
    let mut follower =
        Follower { dir, host, served, authorities, usable_from: Instant::now(), was_good: true };
    tokio::spawn(async move {
        while !follower.served.is_closed() {
            sleep(POLL).await;
            follower.poll(Instant::now());
        }
    });
    Ok(certificates)
}

struct Follower {
    dir: PathBuf,
    host: String,
    served: watch::Sender<Pair>,
    /// `ca.crt` as last seen, and from when pairs under it may be served.
    authorities: Vec<u8>,
    usable_from: Instant,
    was_good: bool,
}

impl Follower {
    fn poll(&mut self, now: Instant) {
        let loaded = load(&self.dir, &self.host);
        let was_good = std::mem::replace(&mut self.was_good, loaded.is_ok());
        match loaded {
            // cert-manager's injector learns of a new CA no sooner than the kubelet does.
            Ok((_, authorities)) if authorities != self.authorities => {
                self.authorities = authorities;
                self.usable_from = now + SETTLE;
            }
            Ok((pair, _)) if now >= self.usable_from => served::replace(&self.served, pair),
            Err(error) if was_good => tracing::warn!(%error, "keeping the last good certificate"),
            _ => {}
        }
    }
}

/// A swap between two reads yields a key that does not match, which the next poll corrects.
fn load(dir: &Path, host: &str) -> Result<(Pair, Vec<u8>), Error> {
    let read = |name| {
        let path = dir.join(name);
        std::fs::read(&path).map_err(|reason| Error::ReadFile { path, reason })
    };
    let pem = Pem {
        chain: read(Pem::CHAIN)?,
        key: read(Pem::KEY)?,
        // Not every kind of issuer fills this in.
        authorities: read(Pem::AUTHORITIES).unwrap_or_default(),
    };
    let pair = Pair::check(&pem, host, Timestamp::now())
        .map_err(|reason| Error::Unusable { place: dir.display().to_string(), reason })?;
    Ok((pair, pem.authorities))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;
    use crate::testing::{HOST, YEAR, handshake, issued};

    /// Writes as the kubelet does: a new folder, then a rename of `..data` onto it.
    fn mount(dir: &Path, pem: &Pem) {
        let version = tempfile::tempdir_in(dir).unwrap().keep();
        let files = [(Pem::CHAIN, &pem.chain), (Pem::KEY, &pem.key), (Pem::AUTHORITIES, &pem.authorities)];
        for (name, content) in files {
            fs::write(version.join(name), content).unwrap();
            if !dir.join(name).is_symlink() {
                symlink(Path::new("..data").join(name), dir.join(name)).unwrap();
            }
        }
        symlink(&version, dir.join("..data_tmp")).unwrap();
        fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    }

    fn follow(dir: &Path, first: &Pem) -> (Certificates, Follower) {
        mount(dir, first);
        let (pair, authorities) = load(dir, HOST).unwrap();
        let (certificates, served) = Certificates::new(pair).unwrap();
        let (dir, host) = (dir.to_owned(), HOST.to_owned());
        (
            certificates,
            Follower { dir, host, served, authorities, usable_from: Instant::now(), was_good: true },
        )
    }

    #[tokio::test]
    async fn a_pair_from_a_new_ca_is_served_after_the_injector_has_had_its_time() {
        let dir = tempfile::tempdir().unwrap();
        let (old, new) = (issued(Timestamp::now() - YEAR / 2), issued(Timestamp::now()));
        let (certificates, mut follower) = follow(dir.path(), &old);
        let (old_expiry, now) = (certificates.not_after(), Instant::now());

        mount(dir.path(), &new);
        follower.poll(now);
        follower.poll(now + POLL);
        assert!(handshake(&certificates, &old.authorities).await.is_ok());
        follower.poll(now + SETTLE);
        assert!(handshake(&certificates, &new.authorities).await.is_ok());
        assert!(handshake(&certificates, &old.authorities).await.is_err());
        assert!(certificates.not_after() > old_expiry);
    }

    #[tokio::test]
    async fn a_broken_pair_leaves_the_last_good_one_and_a_later_good_one_is_taken() {
        let dir = tempfile::tempdir().unwrap();
        let now = Timestamp::now();
        let (good, next) = (issued(now), issued(now));
        let (certificates, mut follower) = follow(dir.path(), &good);
        let mut swap = |pem: &Pem| {
            mount(dir.path(), pem);
            follower.poll(Instant::now());
            follower.poll(Instant::now() + SETTLE);
        };

        for broken in [Pem::default(), Pem { key: good.key.clone(), ..next.clone() }, issued(now - YEAR * 2)]
        {
            swap(&broken);
            assert!(handshake(&certificates, &good.authorities).await.is_ok());
        }
        swap(&next);
        assert!(handshake(&certificates, &next.authorities).await.is_ok());
    }

    #[test]
    fn with_nothing_mounted_the_error_names_the_missing_file() {
        let dir = tempfile::tempdir().unwrap();
        let error = load(dir.path(), HOST).unwrap_err().to_string();
        assert!(error.contains("tls.crt") && error.contains("is mounted"), "{error}");
    }
}
