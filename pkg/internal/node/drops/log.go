package drops

import (
	"context"
	"time"
)

// Log gives a daemon's log a bounded number of lines about what policy refuses, until ctx ends.
func Log(ctx context.Context, write func(line string)) {
	o := Options{
		Limits: Limits{All: 60, PerClient: 20}, SumUp: period,
		Drop:    func(d Drop) error { write(d.String()); return nil },
		LeftOut: func(packets uint64) error { write(LeftOut(packets)); return nil },
	}
	for told := ""; ; {
		l, err := Listen()
		if err == nil {
			if l.Silent != nil {
				write(l.Silent.Error())
			}
			err = l.Run(ctx, o)
			l.Close()
		}
		if err != nil && err.Error() != told {
			told = err.Error()
			write("cannot log refused connections: " + told)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(period):
		}
	}
}
