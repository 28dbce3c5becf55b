# shellcheck shell=bash disable=SC2154
# One node. The profile's user has only the Role in containers/, in the namespace `chaos`. kubectl is the admin.
mkdir -p cni .kube "$home/.kube" sysctl

# kubelet wants these settings, which are the whole machine's. It is shown copies, and told to change no other.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=sysctl/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
done

openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=lab -keyout key.pem -out certificate.pem \
    -addext "subjectAltName=IP:$address" 2>log/openssl.log
write_kubeconfig() {
    cat >"$1" <<END
apiVersion: v1
kind: Config
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "https://$address:6443", certificate-authority: "$PWD/certificate.pem"}}]
users: [{name: lab, user: {token: "$2"}}]
END
}
admin=$(openssl rand -hex 16)
echo "$admin,admin,admin,system:masters" >tokens.csv
write_kubeconfig .kube/config "$admin"
kubectl config use-context lab >/dev/null
cp .kube/config "$home/.kube/"
chown -R "$LAB_USER" "$home/.kube"

cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/empty:1"
# A negative score needs CAP_SYS_RESOURCE, which a sandboxed root may lack.
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni" }
END
cat >cni/10-lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{
    "type": "bridge", "bridge": "lab-pods", "isDefaultGateway": true,
    "ipam": {"type": "host-local", "subnet": "198.19.1.0/24"}}]}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# Nothing outside the lab can reach it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
resolvConf: ""
# The image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
END

serve etcd --data-dir etcd --unsafe-no-fsync
serve containerd --config containerd.toml
serve kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address "$address" --advertise-address "$address" \
    --tls-cert-file certificate.pem --tls-private-key-file key.pem --token-auth-file tokens.csv \
    --authorization-mode RBAC --service-cluster-ip-range 198.19.2.0/24 --kubelet-preferred-address-types InternalIP \
    --service-account-key-file key.pem --service-account-signing-key-file key.pem \
    --service-account-issuer "https://$address:6443"
# A company's base image often names its proxy.
"$python" "$LAB_SOURCE/image.py" image.tar "${proxy_variables[@]}"
await ctr version
ctr --namespace k8s.io images import image.tar >/dev/null
await kubectl get --raw /readyz

as_admin=(--kubeconfig .kube/config)
serve kube-controller-manager "${as_admin[@]}" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file key.pem --root-ca-file certificate.pem
serve kube-scheduler "${as_admin[@]}" --leader-elect=false --secure-port 0
serve kubelet "${as_admin[@]}" --config kubelet.yaml --root-dir "$PWD/kubelet" --node-ip "$address"

kubectl create namespace chaos >/dev/null
kubectl apply --namespace chaos --filename "$checkout/containers/kubernetes-role.yaml" >/dev/null
# Every pod has to state all of these.
kubectl create quota team --namespace chaos \
    --hard requests.cpu=4,limits.cpu=16,requests.memory=20Gi,limits.memory=20Gi,pods=10 >/dev/null
write_kubeconfig user.kubeconfig "$(kubectl create token trainquake --namespace chaos --duration 5h)"
takes_pods() { [ "$(kubectl get node "$(hostname)" --output 'jsonpath={.metadata.name}{.spec.taints}')" = "$(hostname)" ]; }
await kubectl get serviceaccount default --namespace chaos
await kubectl wait --for condition=Ready "node/$(hostname)" --timeout 0
await takes_pods
await kubectl wait --for 'jsonpath={.status.used.pods}=0' quota/team --namespace chaos --timeout 0

write_profile <<END
[kubernetes]
kubeconfig = "$PWD/user.kubeconfig"
context = "lab"
namespace = "chaos"
resources = { memory = "3Gi" }
limits = { cpu = "2" }
image = "lab.invalid/empty:1"
pull_policy = "Never"
workdir = "/tmp"
python = "$python"
mounts = [$mounts]
network_faults = true
END
