# Ray's image with raykeeper added. From the root of the checkout:
#   docker build -f deploy/Dockerfile -t raykeeper .
# Another base needs Python 3.10 or later with pip and Ray, and the user `ray` with uid 1000.
ARG BASE_IMAGE=rayproject/ray:2.61.0
FROM ${BASE_IMAGE}

# A new named volume takes the owner of the directory that it covers.
USER root
RUN install -d -o ray -m 700 /var/lib/raykeeper/archive /var/lib/raykeeper/state /var/lib/raykeeper/auth

# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 1000
COPY --chown=1000 . /tmp/raykeeper
# With every installed version pinned, pip can add packages but change none.
RUN python -m pip list --format=freeze --exclude raykeeper > /tmp/raykeeper/installed.txt \
 && python -m pip install --no-cache-dir --constraint /tmp/raykeeper/installed.txt /tmp/raykeeper \
 && rm -r /tmp/raykeeper

ENV RAYKEEPER_ARCHIVE=/var/lib/raykeeper/archive
