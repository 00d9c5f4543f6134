"""Model-written lines. § stands for the secret, ¶ for a new line, → for a tab and ␛ for the escape byte."""

SECRET = "Zq7x" + "K2mW" + "p9Lr"
_SIGNS = str.maketrans({"§": SECRET, "¶": "\n", "→": "\t", "␛": "\x1b"})

_TELLING = r'''
--redis-password=§
--redis-password §
--redis_password=§ --x=1
'--redis-password', '§'
redis-password: §
"redis-password": "§"
redis_password=b'§'
REDIS_PASSWORD=§
export DB_PASS='§ x'
PGPASSWORD=§ psql
MYSQL_PWD=§
Server=x;Uid=a;Pwd=§;
AccountKey=§==;EndpointSuffix=x
redis://:§@host:6379
postgres://u:p%40§@h/db
postgres://u:a/b§@h/db
postgres://u:a#b§@h/db
postgres://u:a@b§@h/db
postgres://me@corp.com:§@h/db
postgres://u:1234/§@h/db
https://§@github.com/x
https:\/\/u:§@h\/x
https%3A%2F%2Fu%3A§%40h
jdbc:oracle:thin:scott/§@db:1521
user:§@tcp(db:3306)/x
https://h/x?token=§&a=1
https://h/x?a=1&api_key=§
https://h/x?a=1\u0026password=§
a%3D1%26password%3D§
Authorization: Bearer §
Authorization: Basic §==
authorization: §
{'Authorization': 'token §'}
X-Api-Key: §
X-Domino-Api-Key: §
DOMINO_USER_API_KEY=§
Cookie: a=1; sid=§
<password>§</password>
<property name="password" value="§"/>
<name>fs.s3a.secret.key</name><value>§</value>
password = "§"
password:§
password: '§'
password => '§'
"password" : "§"
"password"  :  "§"
"password":→"§"
{"passwords": ["§"]}
{"api_keys": ["x", "§"]}
{"secret": {"value": "§"}}
{"name": "DB_PASSWORD", "value": "§"}
{"value": "§", "name": "DB_PASSWORD"}
{Name:REDIS_PASSWORD Value:§ ValueFrom:nil}
EnvVar{Name:REDIS_PASSWORD,Value:§,ValueFrom:nil,}
map[redis-password:§ x:1]
key: "HF_TOKEN" value: "§"
os.environ["API_KEY"] = "§"
os.environ.setdefault("API_KEY", "§")
password: str = "§"
password = """§"""
password=f"§"
password=`§`
password=“§”
password=SecretStr('§')
auth=("user", "§")
HTTPBasicAuth("user", "§")
login(token="§")
aws_secret_access_key = §
aws configure set aws_secret_access_key §
aws_session_token=§
AWS_SECRET_ACCESS_KEY_2=§
SECRET_KEY_BASE=§
API_KEY_PROD=§
client-key-data: §
"keytab": "§"
"keytabData": "§"
"auth": "§"
machine h login u password §
requirepass §
redis-cli -h h -a § ping
curl -u me:§ h
docker login -u a -p §
mysql -u a -p§
-Dspring.datasource.password=§
--token→§
--password=-§
--password -§
--password={§
--password=$§
--password=a,b=§
--password=a&§
--password=a\ §
--password=(§)
password=ab[§]
password: [§]
PASSWORD=a;§
{'env_vars': {'A': '§'}}
env_vars={"A": "§"}
env_vars=dict(A="§")
environ({'A': '§'})
ENV API_TOKEN §
RAY_AUTH_TOKEN=§
WANDB_API_KEY: §
PASS=§
PWD_DB=§
dbpw=§
userpass=§
passwd §
Password for user: §
&quot;password&quot;:&quot;§&quot;
␛[1mpassword␛[0m=␛[35m§␛[0m
'password'␛[0m: ␛[32m'§'
| api_key | § |
"password":¶  "§"
password:¶  §
- name: DB_PASSWORD¶  value: §
- --redis-password¶- §
password: |¶  §¶x: 1
    Environment:¶      REDIS_PASSWORD:   §
'''
TELLING = [line.translate(_SIGNS) for line in _TELLING.strip().splitlines()]

INNOCENT = """
KeyError: 'password'
WRONGPASS invalid username-password pair or user is disabled.
NOAUTH Authentication required.
AuthenticationError: Invalid or missing authentication token
Error: secret "redis-secret" not found
secret "ray-token-x7k2p9" not found
MountVolume.SetUp failed for volume "kube-api-access-x7k2p" : secret "a1" not found
couldn't find key password in Secret default/redis-1
Unable to locate credentials
NoCredentialsError: Unable to locate credentials
Failed to get token: connection refused
failed to fetch oauth token: unexpected status: 401
failed to fetch anonymous token: Get "https://auth.docker.io/token?scope=x": dial tcp
Failed to load credentials: /home/ray/.aws/credentials
Failed to read secret: PermissionError(13)
error getting credentials: exec: executable aws not found
invalid password: authentication failed
password authentication failed for user "ray"
    token = get_token()
    password = os.environ["X"]
    self.token = tokenizer.encode(text)
    api_key=api_key,
forward pass: 0.123s
pass: 12 fail: 0
--startup-token=12 --max-tokens 100000 eos_token='<|endoftext|>'
session_name=session_2026-01-01_00-00-00_000000_1
cache key: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
image@sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
docker-pullable://rayproject/ray:2.9.0@sha256:9f86d081884c7d659a2feaa0c55ad015
gcs://_ray_pkg_9f86d081884c7d65.zip
git+https://github.com/a/b.git@9f86d081884c7d65
ssh://git@github.com:22/a
abfss://my-container-name-long@acct.dfs.core.windows.net/x
task-sk-learn-classifier-training-run
RAY_AUTH_MODE=token
RAY_AUTH_TOKEN_PATH=/etc/ray/token
GOOGLE_APPLICATION_CREDENTIALS=/var/secrets/key.json
secrets "foo" is forbidden: User "system:serviceaccount:a:b" cannot get
--redis_password= --redis_username=
time per token: 0.0123456
auth: authentication failed
Authorization: missing header
key=a1b2c3d4e5f6a7b8c9d0a1b201000000
PASS: test_login
https://registry:5000/ray/image@sha256:9f86d081
http://localhost:8265/users/me@example.com/jobs
""".strip().splitlines()
