package doctor

import (
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/modules"
)

// missingModules finds what the kernel lacks, also on a host where no ADD has worked yet.
func (e *exam) missingModules() []Finding {
	missing, err := modules.Missing(config.RoleGangway.Parts())
	if e.failed(err) || len(missing) == 0 {
		return nil
	}
	return []Finding{{Check: "modules", Severity: Fault, Message: modules.Describe(missing), Effect: "an ADD that needs it fails", Remedy: modules.Remedy}}
}
