"""The API's name for each type of file, by `S_IFMT`."""

import stat

from sandmesh.v1.files_pb2 import FileInfo

FILE_TYPES = {
    stat.S_IFREG: FileInfo.TYPE_FILE,
    stat.S_IFDIR: FileInfo.TYPE_DIRECTORY,
    stat.S_IFLNK: FileInfo.TYPE_SYMLINK,
    stat.S_IFIFO: FileInfo.TYPE_FIFO,
    stat.S_IFSOCK: FileInfo.TYPE_SOCKET,
    stat.S_IFCHR: FileInfo.TYPE_DEVICE,
    stat.S_IFBLK: FileInfo.TYPE_DEVICE,
}
