//! The checks that need published data which is not in the repository.

use std::process::Command;

use crate::support::repo_path;

#[support::tag(wasm_only)]
#[test]
fn a_check_without_its_data_fails_in_ci_and_is_skipped_elsewhere() {
    for (target, variable) in [
        ("test-istio", "ISTIO_CRDS"),
        ("test-quoted-keys", "STRUCTURED_FIELD_TESTS"),
    ] {
        for (ci, passes) in [("true", false), ("", true)] {
            let ran = Command::new("make")
                .current_dir(repo_path(""))
                .env_remove("MAKEFLAGS")
                .env("CI", ci)
                .args(["-s", "-o", "module", target, &format!("{variable}=missing")])
                .output()
                .unwrap();
            let said = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
            assert_eq!(ran.status.success(), passes, "{said}");
            assert!(said.contains(variable), "{said}");
        }
    }
}
