//! Certificates, passwords and their Secrets.

use lab::{Site, cnf::Options, pki::Certificate, until};
use serde_json::json;

use crate::{running, running_with, site};

const NAME: &str = "*.default.pod.cluster.local";

fn with_application() -> Site {
    let site = site();
    site.pod("web-1", 1);
    site.app("web");
    site
}

#[test]
fn a_certificate_that_does_not_verify_gets_no_request_until_the_ca_is_right() {
    let site = with_application();
    let cnf = site.cnf("cnf1");
    site.secret("cnf1-cert", "ca.crt", &Certificate::issue(NAME).ca);
    let _controller = site.controller(&[]);
    assert!(site.reports("web", "BadCertificate")["message"].to_string().contains("certificate does not verify"));
    site.secret("cnf1-cert", "ca.crt", "not PEM");
    cnf.options().password.push('x');
    assert!(cnf.take_requests().is_empty());
    site.secret("cnf1-cert", "ca.crt", &Options::default().certificate.unwrap().ca);
    site.reports("web", "LoginRefused");
    site.secret("cnf1-account", "password", "root1x\n");
    cnf.steers([1]);
}

#[test]
fn a_certificate_for_another_namespace_needs_its_name_to_be_given() {
    let site = with_application();
    let cnf =
        site.cnf_with("edge/cnf1", Options { certificate: Some(Certificate::self_signed(NAME)), ..Options::default() });
    let controller = site.controller(&["--cnf-namespaces=*"]);
    assert!(site.reports("web", "BadCertificate")["message"].to_string().contains("--cnf-server-name"));
    drop(controller);
    let _controller = site.controller(&["--cnf-namespaces=edge", "--cnf-server-name={ip}.default.pod.cluster.local"]);
    cnf.steers([1]);
}

#[test]
fn an_expired_login_and_rotated_secrets_need_no_restart_of_the_controller() {
    let (site, cnf, controller) = running([1]);
    cnf.require_login();
    cnf.expire_sessions();
    site.pod("web-2", 2);
    cnf.steers([1, 2]);

    let (password, certificate) = ("Zq7 &=%+rotated", Certificate::issue(NAME));
    site.secret("cnf1-account", "password", password);
    site.secret("cnf1-cert", "ca.crt", &certificate.ca);
    assert_eq!(site.status_says("web", "RestartNeeded")["state"], "In Sync");
    cnf.expire_sessions();
    site.pod("web-3", 3);
    cnf.steers([1, 2, 3]);

    cnf.options().password = password.into();
    cnf.options().certificate = Some(certificate);
    site.restart_container(&cnf, || {});
    cnf.steers([1, 2, 3]);
    until("the advice is withdrawn", || !site.status("web").to_string().contains("RestartNeeded"));
    let events = site.events().to_string();
    assert!(![controller.log(), events, site.status("web").to_string()].concat().contains("Zq7"));
}

#[test]
fn a_password_is_never_sent_in_the_clear_and_a_missing_secret_is_named() {
    let (site, cnf, _controller) = running_with(Options::of(lab::cnf::Generation::Oldest), &[], [1]);
    site.label_pod(&cnf.pod, json!({"cnf-account-secret": "account"}));
    site.status_says("web", "default/account does not exist");
    site.secret("account", "password", "Zq7secret");
    site.status_says("web", "no cnf-cert-secret");
    assert!(cnf.take_requests().iter().all(|request| !request.body.contains("Zq7")));
}

#[test]
fn a_certificate_that_is_its_own_ca_is_trusted_if_its_name_and_dates_hold() {
    let site = with_application();
    let cnf = site.cnf("cnf1");
    let _controller = site.controller(&[]);
    for (certificate, words) in [
        (Certificate::self_signed_ca("other.example"), "--cnf-server-name"),
        (Certificate::expired_self_signed_ca(NAME), "expired"),
        (Certificate::self_signed_ca(NAME), "In Sync"),
    ] {
        cnf.stop();
        site.secret("cnf1-cert", "ca.crt", &certificate.ca);
        cnf.options().certificate = Some(certificate);
        site.restart_container(&cnf, || {});
        site.status_says("web", words);
    }
    cnf.steers([1]);
}

#[test]
fn a_refusal_of_private_callers_is_not_taken_for_a_wrong_password() {
    let site = with_application();
    let _cnf = site.cnf_with("cnf1", Options { refuses_private_callers: true, ..Options::default() });
    let _controller = site.controller(&[]);
    assert_ne!(site.status_says("web", "rfc1918_filter")["conditions"][0]["reason"], "LoginRefused");
}
