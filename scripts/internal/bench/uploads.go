//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	copyMBs        = "MB/s, with the faster peer"
	filesPerSecond = "files/s"
	uploadsP99     = "call p99 beside uploads ÷ beside downloads"
	uploadsMBs     = "4 uploads ÷ 4 downloads, by rate"
	brokerPeak     = "broker's peak memory, MiB"
	nodePeak       = "a node's peak memory, MiB"

	smallFiles    = 10_000
	smallFolder   = "small"
	largeFileSize = 5 << 30
)

// copiers starts the trial's stack, and returns what peer or ours makes of it.
func (t *trial) copiers(
	ctx context.Context, peer func(*stack.SSH) []stack.Copier, ours func(*stack.Nexusd) stack.Copier,
) ([]stack.Copier, error) {
	if t.stack == peerStack {
		env, err := t.newEnv()
		if err != nil {
			return nil, err
		}
		ssh, err := env.StartSSH(ctx)
		return peer(ssh), err
	}
	broker, err := t.startNexusd(ctx)
	if err == nil {
		_, err = broker.AddTarget(ctx)
	}
	return []stack.Copier{ours(broker)}, err
}

// timeCopy times a whole command, with its connections and its checks. Then it compares and removes what has arrived.
func (t *trial) timeCopy(ctx context.Context, copier stack.Copier, name string) (time.Duration, error) {
	syscall.Sync() // so that no copier waits for what an earlier one wrote
	start := time.Now()
	if err := copier.Copy(ctx, name); err != nil {
		return 0, fmt.Errorf("%s: %w", copier.Name, err)
	}
	took := time.Since(start)
	inbox := t.envs[0].Inbox()
	err := fs.WalkDir(os.DirFS(t.share()), name, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		sent, sentErr := os.ReadFile(filepath.Join(t.share(), path))
		arrived, err := os.ReadFile(filepath.Join(inbox, path))
		if err = cmp.Or(sentErr, err); err == nil && !bytes.Equal(sent, arrived) {
			err = fmt.Errorf("%s has changed %s", copier.Name, path)
		}
		return err
	})
	return took, cmp.Or(err, os.RemoveAll(filepath.Join(inbox, name)))
}

// fileRate measures one large file, with each of the peers.
func fileRate(
	peer func(*stack.SSH) []stack.Copier, ours func(*stack.Nexusd) stack.Copier,
) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		copiers, err := t.copiers(ctx, peer, ours)
		if err != nil {
			return err
		}
		var each []figure
		var best float64
		for _, copier := range copiers {
			took, err := t.timeCopy(ctx, copier, stack.FileName)
			if err != nil {
				return err
			}
			rate := megabytesPerSecond(fileSize, took)
			each, best = append(each, figure{copier.Name + ", MB/s", rate}), max(best, rate)
		}
		t.record(copyMBs, best)
		if len(each) > 1 {
			t.figures = append(t.figures, each...)
		}
		return nil
	}
}

func uploadPeers(s *stack.SSH) []stack.Copier { return []stack.Copier{s.SCP(), s.Rsync()} }
func copyPeers(s *stack.SSH) []stack.Copier   { return []stack.Copier{s.SCPBetweenNodes(), s.Rsync()} }

// createSmallFiles makes 100 folders of files from 1 to 8,000 bytes, unless an earlier trial has.
func (b *bench) createSmallFiles() error {
	top := filepath.Join(b.share(), smallFolder)
	if _, err := os.Stat(top); err == nil {
		return nil
	}
	for i := range smallFiles {
		path := filepath.Join(top, fmt.Sprint("folder", i%100), fmt.Sprint("file", i))
		content := b.content[i*8000:][:1+i*7919%8000]
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644)); err != nil {
			return err
		}
	}
	return nil
}

// smallFileRate leaves scp out: it takes several round trips for each file.
func smallFileRate(ctx context.Context, t *trial) error {
	if err := t.createSmallFiles(); err != nil {
		return err
	}
	rsync := func(s *stack.SSH) []stack.Copier { return []stack.Copier{s.Rsync()} }
	copiers, err := t.copiers(ctx, rsync, (*stack.Nexusd).FleetCopy)
	if err != nil {
		return err
	}
	took, err := t.timeCopy(ctx, copiers[0], smallFolder)
	t.record(filesPerSecond, smallFiles/took.Seconds())
	return err
}

// repeating gives its content again and again.
type repeating struct {
	content []byte
	offset  int
}

func (r *repeating) Read(p []byte) (int, error) {
	n := copy(p, r.content[r.offset:])
	r.offset = (r.offset + n) % len(r.content)
	return n, nil
}

func (t *trial) put(ctx context.Context, broker *stack.Nexusd, name string, size int64) error {
	return broker.Put(ctx, name, io.LimitReader(&repeating{content: t.content}, size), size)
}

// busyUploads is busyLink with four downloads and then with four uploads, on the same link.
func busyUploads(ctx context.Context, t *trial, broker *stack.Nexusd) error {
	return t.withMixedLoad(ctx, broker, func(m mixedLoad) error {
		// measure returns the calls' p99 in ms, and the rate in MB/s.
		measure := func(condition string, moved func() int64) (p99, rate float64, err error) {
			if _, err := m.callers.Pace(ctx, bulkWarmUp, callInterval); err != nil {
				return 0, 0, err
			}
			before, start := moved(), time.Now()
			calls, err := m.callers.Pace(ctx, 2*t.window(), callInterval)
			if err != nil {
				return 0, 0, err
			}
			p99, rate = millis(calls.Percentile(99)), megabytesPerSecond(moved()-before, time.Since(start))
			t.record("call p99 beside 4 "+condition+", ms", p99)
			t.record("4 "+condition+", MB/s", rate)
			return p99, rate, nil
		}
		var downP99, downRate float64
		err := m.file.During(ctx, 4, func() (err error) {
			downP99, downRate, err = measure("downloads", m.file.Received)
			return err
		})
		if err != nil {
			return err
		}

		sending, stop := context.WithCancel(ctx)
		var uploads sync.WaitGroup
		failures := make([]error, 4)
		for i := range failures {
			uploads.Go(func() {
				if err := t.put(sending, broker, fmt.Sprint(i), fileSize); sending.Err() == nil {
					failures[i] = cmp.Or(err, errors.New("an upload ended before the measurement"))
				}
			})
		}
		upP99, upRate, err := measure("uploads", func() int64 { return folderSize(broker.Env.Inbox()) })
		stop()
		uploads.Wait()
		t.record(uploadsP99, upP99/downP99)
		t.record(uploadsMBs, upRate/downRate)
		return cmp.Or(err, cmp.Or(failures...))
	})
}

// folderSize counts what has arrived. The client's own count would include what waits in buffers.
func folderSize(dir string) (size int64) {
	entries, _ := os.ReadDir(dir) // a rate of zero shows a failure
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			size += info.Size()
		}
	}
	return size
}

// largeFile uploads a file, copies it to a second node, and reads every process's peak memory after each size.
func largeFile(ctx context.Context, t *trial, broker *stack.Nexusd) error {
	target, err := broker.AddTarget(ctx)
	if err != nil {
		return err
	}
	for _, size := range []int64{fileSize, largeFileSize} {
		name := fmt.Sprint(size>>20, " MiB")
		path := filepath.Join(broker.Env.Inbox(), name)
		if err := t.put(ctx, broker, name, size); err != nil {
			return err
		}
		if err := broker.CopyTo(ctx, path, name+" copy"); err != nil {
			return err
		}
		var peaks []float64
		for _, process := range []*proc.Process{broker.Process, broker.Node, target} {
			memory, err := proc.MemoryOf(process.PID())
			if err != nil {
				return err
			}
			peaks = append(peaks, memory.Peak/1024)
		}
		t.record(brokerPeak+", after "+name, peaks[0])
		t.record(nodePeak+", after "+name, max(peaks[1], peaks[2]))
	}
	return nil
}
