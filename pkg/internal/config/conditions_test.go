package config

import (
	"fmt"
	"strings"
	"testing"
)

func parseWith(keys string) (*Request, error) {
	return Parse(RoleGangway, []byte(`{"cniVersion": "1.1.0", "name": "n", "ipam": {"subnet": "172.22.0.0/24"}, `+keys+`}`), "")
}

func TestConditionsReadAsIptablesReadsThem(t *testing.T) {
	for words, want := range map[string]string{
		`[]`:                              `{{[] false} {[] false}  false}`,
		`0`:                               `{{[] false} {[] false}  false}`,
		`["-i", "+"]`:                     `{{[] false} {[] false}  false}`,
		`["!", "-d", "127.0.0.1"]`:        `{{[] false} {[127.0.0.1/32] true}  false}`,
		`["-s", "10/8,192.168.7/24"]`:     `{{[10.0.0.0/8 192.168.7.0/24] false} {[] false}  false}`,
		`["--src", "10.1.2.3/8,1.1.1.1"]`: `{{[10.0.0.0/8 1.1.1.1/32] false} {[] false}  false}`,
		`["--destination=10.1.2.3/255.255.0.0", "-ieth+"]`:     `{{[] false} {[10.1.0.0/16] false} eth+ false}`,
		`["!", "--in-interface", "wg0", "-s", "192.0.2.0/24"]`: `{{[192.0.2.0/24] false} {[] false} wg0 true}`,
	} {
		req, err := parseWith(`"conditionsV4": ` + words)
		if err != nil {
			t.Errorf("%s: %v", words, err)
		} else if got := fmt.Sprint(req.Network.Publish.ConditionsV4); got != want {
			t.Errorf("%s: got %s, want %s", words, got, want)
		}
	}
}

func TestBadConditionsAndEgressAreRefusedByName(t *testing.T) {
	tooMany := strings.Repeat(`"10.0.0.0/8", `, maxCIDRs) + `"10.0.0.0/8"`
	for keys, want := range map[string]string{
		`"conditionsV4": ["-m", "set"]`:                                                 `conditionsV4[0] "-m" is a match that gangway lacks`,
		`"conditionsV4": ["-s", "1.1.1.1", "--sport", "53"]`:                            `conditionsV4[2] "--sport" is a match`,
		`"conditionsV4": ["ip", "daddr", "!=", "1.1.1.1"]`:                              `conditionsV4[0] "ip" is a match`,
		`"conditionsV4": ["!"]`:                                                         `"!" is a match`,
		`"conditionsV4": ["-s"]`:                                                        `"-s" has no value`,
		`"conditionsV4": ["-s", 1]`:                                                     `conditionsV4[1] 1 has the wrong type`,
		`"conditionsV4": ["-s", "1.1.1.1", "--source", "2.2.2.2"]`:                      `"--source" is given twice`,
		`"conditionsV4": ["-s", "1.1.1.1,example.com"]`:                                 `has "example.com", which is no address`,
		`"conditionsV4": ["-s", "1.1.1.1/255.0.255.0"]`:                                 `which is no address`,
		`"conditionsV6": ["-d", "1.1.1.1"]`:                                             `of the other family`,
		`"conditionsV6": ["-i", "e\"th"]`:                                               `is not a link's name`,
		`"conditionsV6": ["!", "-i", "+"]`:                                              `is not a link's name`,
		`"conditionsV4": ["-s", "` + strings.Repeat("1.1.1.1,", maxCIDRs) + `1.1.1.1"]`: "more than 20000",
		`"ingressCIDRs": [` + tooMany + `]`:                                             "ingressCIDRs [...] has more than 20000",
		`"clusterCIDRs": [` + tooMany + `]`:                                             "clusterCIDRs [...] has more than 20000",
		`"nonMasqueradeCIDRs": [` + tooMany + `]`:                                       "nonMasqueradeCIDRs [...] has more than 20000",
		`"nonMasqueradeCIDRs": ["10.0.0.1/8"]`:                                          "has host bits set",
		`"snatAddresses": "192.0.2.1"`:                                                  "has the wrong type",
		`"snatAddresses": ["192.0.2.0/24"]`:                                             "is not an IP address",
		`"snatAddresses": ["fe80::1"]`:                                                  "cannot be the source",
		`"snatAddresses": ["192.0.2.1", "192.0.2.2"]`:                                   `snatAddresses[1] "192.0.2.2" is a second address`,
		`"snatAddresses": ["192.0.2.1"], "ipMasq": false`:                               "ipMasq is false",
	} {
		if _, err := parseWith(keys); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", keys, err, want)
		}
	}
}
