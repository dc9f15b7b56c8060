package cli

import (
	"os"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/schollz/progressbar/v3"
)

// progress is a bar on standard error, if that is a terminal.
type Progress struct {
	label string
	bar   *progressbar.ProgressBar
}

func NewProgress(label string) *Progress { return &Progress{label: label} }

func (p *Progress) Show(done, total int) {
	// A bar that was once full draws no more, and the total may still grow.
	if done >= total || !isatty.IsTerminal(os.Stderr.Fd()) {
		return
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(os.Stderr),
			progressbar.OptionSetDescription(p.label),
			progressbar.OptionShowCount(), progressbar.OptionThrottle(50*time.Millisecond))
	}
	p.bar.ChangeMax(total)
	_ = p.bar.Set(done) // it is only for show
}

func (p *Progress) Clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
