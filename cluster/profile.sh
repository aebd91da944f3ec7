# For /etc/profile.d in the image. Ray's launcher runs its commands in `bash --login`, where
# Debian's /etc/profile replaces the PATH that the Dockerfile sets.
export PATH=/opt/kuaisim/venv/bin:$PATH:/usr/local/nvidia/bin
