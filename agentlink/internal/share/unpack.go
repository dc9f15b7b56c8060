package share

import (
	"cmp"
	"context"
	"io"
	"os"
	"path"
	"slices"

	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/unpack"
)

// Unpacked is what an archive has become.
type Unpacked = unpack.Result

// ErrNoTopFolder is Unpack's refusal of an archive that UnpackLoose takes.
var ErrNoTopFolder = unpack.ErrNoTopFolder

// unpacker puts a part's archive in place.
type unpacker struct {
	Unpacked
	part   *Part
	writer *writer
}

// Unpack makes the part's target of a tar that holds one folder, and removes the part. A new folder appears whole.
// One that exists gets the files one by one, once all have been unpacked, and keeps its others.
func (p *Part) Unpack(ctx context.Context, archive io.Reader) (Unpacked, error) {
	return p.unpack(ctx, archive, false)
}

// UnpackLoose is Unpack for a tar that holds the folder's content, without the folder around it.
func (p *Part) UnpackLoose(ctx context.Context, archive io.Reader) (Unpacked, error) {
	return p.unpack(ctx, archive, true)
}

func (p *Part) unpack(ctx context.Context, archive io.Reader, loose bool) (Unpacked, error) {
	defer p.dir.dir.RemoveAll(disk.StagingName(p.name)) // RemovePart tries again
	staged, err := p.stage(ctx, archive, loose)
	if err != nil {
		return Unpacked{}, err
	}
	w, at, err := p.relocate()
	if err != nil {
		return Unpacked{}, err
	}
	defer at.dir.Close()
	u := &unpacker{staged, p, w}
	if err := u.install(at); err != nil {
		return Unpacked{}, writeError(p.target.Path, err)
	}
	_ = p.file.Close() // it has been read
	return u.Unpacked, writeError(p.target.Path, disk.RemovePart(p.dir.dir, p.name))
}

func (p *Part) stage(ctx context.Context, archive io.Reader, loose bool) (Unpacked, error) {
	w, target, err := p.relocate()
	if err != nil {
		return Unpacked{}, err
	}
	defer target.dir.Close()
	dir, name := p.dir.dir, disk.StagingName(p.name)
	if err := cmp.Or(dir.RemoveAll(name), dir.Mkdir(name, 0o700)); err != nil {
		return Unpacked{}, writeError(p.target.Path, err)
	}
	staging, err := openFolder(dir, name)
	if err != nil {
		return Unpacked{}, writeError(p.target.Path, err)
	}
	defer staging.Close()
	staged, err := unpack.Into(ctx, staging, archive, loose, func(names []string, isFolder bool) error {
		return explain(w.checkBelow(target, names, isFolder))
	})
	return staged, writeError(p.target.Path, err)
}

// checkBelow says why names may not be written below a folder's place.
func (w *writer) checkBelow(folder place, names []string, isFolder bool) error {
	if !folder.isFolder() { // it is yet to be made
		return cmp.Or(checkNames(names), w.checkReserved(folder.dir, slices.Concat(folder.rest, names)))
	}
	at, err := w.descend(folder.dir, names)
	if err != nil {
		return err
	}
	defer at.dir.Close()
	return at.admits(isFolder, true)
}

// openFolder opens a folder, and not one that a link in its place leads to.
func openFolder(dir *os.Root, name string) (*os.Root, error) {
	info, err := dir.Lstat(name)
	if err != nil {
		return nil, err
	}
	var folder Item
	if err := folder.openIn(dir, name, true); err != nil {
		return nil, err
	}
	if !isSame(info, folder.Info) {
		folder.Close()
		return nil, errReplaced
	}
	return folder.dir, nil
}

// install moves what is staged to the target.
func (u *unpacker) install(at place) error {
	dir, name := u.part.dir.dir, disk.StagingName(u.part.name)
	if !at.isFolder() {
		defer disk.SyncFolder(dir)
		return dir.Rename(name, at.rest[0])
	}
	staged, err := openFolder(dir, name)
	if err != nil {
		return err
	}
	defer staged.Close()
	return cmp.Or(u.merge(staged, at.dir, ""), disk.SyncAll(dir))
}

// merge moves the entries of staged, which is at dir below the top, into a folder that exists.
func (u *unpacker) merge(staged *os.Root, into *Item, dir string) error {
	from, err := staged.Open(".")
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := into.dir.Open(".")
	if err != nil {
		return err
	}
	defer to.Close()
	entries, err := from.ReadDir(0)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		at, err := u.writer.descend(into, []string{entry.Name()})
		if err == nil {
			switch err = at.admits(entry.IsDir(), true); {
			case err == nil && at.isFolder():
				err = u.mergeChild(staged, entry.Name(), at.dir, name)
			case err == nil:
				err = disk.Move(u.part.dir.dir, from, to, entry.Name())
			}
			at.dir.Close()
		}
		if err != nil { // the others have moved, or still can
			u.LeftOut.Add(name, explain(err).Error())
			if !entry.IsDir() {
				u.Files--
			}
		}
	}
	return nil
}

func (u *unpacker) mergeChild(staged *os.Root, child string, into *Item, dir string) error {
	folder, err := openFolder(staged, child)
	if err != nil {
		return err
	}
	defer folder.Close()
	return u.merge(folder, into, dir)
}
